package server
func (s *Server) Health() error { return nil }
