package remote

import (
	"context"
	"errors"
	"fmt"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/vfs"
)

// transferTries is how often data may arrive damaged before the transfer fails.
const transferTries = 4

// Write returns once the batch is durable at the server.
func (f *File) Write(batch vfs.Batch) (vfs.Attr, error) { return f.write(f.fs.run, batch) }

// TryWrite implements vfs.Deferrer.
func (f *File) TryWrite(batch vfs.Batch) (vfs.Attr, error) { return f.write(f.fs.tryRun, batch) }

func (f *File) write(run runner, batch vfs.Batch) (attr vfs.Attr, err error) {
	if err := vfs.CheckRuns(batch.Runs, len(batch.Data)); err != nil {
		return attr, err
	}
	limit := f.fs.maxTransferBytes()
	if len(batch.Data) <= limit {
		return f.writeBatch(run, batch)
	}
	// A run that is cut gets new checksums, which would hide earlier corruption.
	if err := batch.Verify(); err != nil {
		return attr, err
	}
	for _, part := range split(batch, limit) {
		part.Time = batch.Time
		if attr, err = f.writeBatch(run, part); err != nil {
			break
		}
	}
	return attr, err
}

// maxTransferBytes is less than a batch if the path is forced or little memory may be pinned.
func (fs *FS) maxTransferBytes() int {
	return min(vfs.MaxBatchBytes, max(1, fs.attached.Load().conn.MaxPayloadBytes()))
}

// split divides a batch, in order, into parts of at most limit bytes.
func split(batch vfs.Batch, limit int) []vfs.Batch {
	parts, data := []vfs.Batch{{Data: batch.Data[:0]}}, batch.Data
	for _, whole := range batch.Runs {
		for run := whole; run.Offset < whole.End(); run.Offset = run.End() {
			run.Length = uint32(min(whole.End()-run.Offset, int64(limit)))
			if run.Length < whole.Length {
				run.Sum = vfs.Sum(data[:run.Length])
			}
			if last := parts[len(parts)-1]; len(last.Data)+int(run.Length) > limit || len(last.Runs) == vfs.MaxBatchRuns {
				parts = append(parts, vfs.Batch{Data: data[:0]})
			}
			part := &parts[len(parts)-1]
			part.Runs, part.Data = append(part.Runs, run), part.Data[:len(part.Data)+int(run.Length)]
			data = data[run.Length:]
		}
	}
	return parts
}

func (f *File) writeBatch(run runner, batch vfs.Batch) (attr vfs.Attr, err error) {
	err = f.runBy(run, true, func(try attempt) (err error) {
		for tries := 1; ; tries++ {
			attr, err = f.writeOnce(try, batch)
			// Sending again cannot repair a batch that is wrong here too.
			if !errors.Is(err, vfs.ErrChecksum) || tries == transferTries || batch.Verify() != nil {
				return err
			}
			f.fs.counters.badChecksums.Add(1)
			try.repeated = true
		}
	})
	return attr, err
}

// writeOnce takes the fastest path the first time. A repeat is staged through the
// server's buffer, in case the path was at fault.
func (f *File) writeOnce(try attempt, batch vfs.Batch) (attr vfs.Attr, err error) {
	counters := &f.fs.counters
	args := crfsproto.Write{ID: f.id, Careful: try.repeated, Runs: batch.Runs, PayloadBytes: len(batch.Data)}
	if try.terms.Features.Has(crfsproto.WriteTimes) {
		args.Time = batch.Time
	}
	if try.goesDirect(len(batch.Data)) {
		if attr, err = try.place(args, batch.Data); !errors.Is(err, crfsproto.ErrNoLease) {
			count(&counters.directWriteBytes, len(batch.Data), err)
			return attr, err
		}
		counters.leasesRefused.Add(1)
	}
	err = try.send(context.Background(), try.stamp, &call{proc: crfsproto.ProcWrite, args: &args, payload: batch.Data, results: (*crfsproto.Attr)(&attr)})
	count(&counters.sentWriteBytes, len(batch.Data), err)
	return attr, err
}

func (f *File) Read(into []byte, offset int64) (int, error) { return f.read(f.fs.run, into, offset) }

// TryRead implements vfs.Deferrer.
func (f *File) TryRead(into []byte, offset int64) (int, error) {
	return f.read(f.fs.tryRun, into, offset)
}

func (f *File) read(run runner, into []byte, offset int64) (total int, err error) {
	for err = f.usable(); err == nil && total < len(into); {
		step, filled := into[total:min(len(into), total+f.fs.maxTransferBytes())], 0
		err = f.runBy(run, false, func(try attempt) (err error) {
			filled, err = f.readStep(try, step, offset+int64(total))
			return err
		})
		if total += filled; filled < len(step) {
			break
		}
	}
	if err != nil {
		return 0, err
	}
	return total, nil
}

// readStep fetches directly what it can, and asks for the rest.
func (f *File) readStep(try attempt, into []byte, offset int64) (int, error) {
	counters, fetched := &f.fs.counters, 0
	if try.goesDirect(len(into)) {
		n, atEnd, err := try.fetch(crfsproto.Range{ID: f.id, Offset: offset, Length: len(into)}, into)
		count(&counters.directReadBytes, n, err)
		switch {
		case errors.Is(err, crfsproto.ErrNoLease):
			counters.leasesRefused.Add(1)
		case errors.Is(err, vfs.ErrChecksum):
			counters.badChecksums.Add(1)
			try.repeated = true
		case err != nil || atEnd || n == len(into):
			return n, err
		default:
			fetched = n
		}
	}
	n, err := f.readChunk(try, into[fetched:], offset+int64(fetched))
	count(&counters.sentReadBytes, n, err)
	return fetched + n, err
}

func (f *File) readChunk(try attempt, into []byte, offset int64) (int, error) {
	args := crfsproto.Read{Range: crfsproto.Range{ID: f.id, Offset: offset, Length: len(into)}, Careful: try.repeated}
	for range transferTries {
		var data crfsproto.Data
		c := call{proc: crfsproto.ProcRead, args: &args, results: &data, maxResults: crfsproto.MaxDataBytes, into: into}
		if err := try.send(context.Background(), stamp{}, &c); err != nil {
			return 0, err
		}
		if c.filled == data.PayloadBytes && data.Checks.Match(into[:c.filled]) {
			return c.filled, nil
		}
		// The damage may be on the medium, where only the server can repair it.
		f.fs.counters.badChecksums.Add(1)
		args.Careful = true
	}
	return 0, fmt.Errorf("%d bytes at offset %d arrived damaged %d times: %w", len(into), offset, transferTries, vfs.ErrChecksum)
}
