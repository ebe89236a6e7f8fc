package server

import "github.com/crfs/crfs/internal/rpc/oncrpc"

// program is one version of one ONC RPC program.
type program struct {
	number, version uint32
	// payloadAt is nil if no procedure takes a payload.
	payloadAt func(procedure uint32, prefix []byte) (offset int, ok bool)
	serve     func(c *conn, req *oncrpc.Request)
}

// allPrograms lists what the server speaks. It is called once.
func (s *Server) allPrograms() []program {
	s.nfs = newNFSService(s)
	return append(s.nfs.programs(), crfsProgram())
}
