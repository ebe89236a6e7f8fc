package drain

import (
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/minio/minio-go/v7"

	"github.com/crfs/crfs/internal/sys/chans"
)

// A request that S3 throttles is made again after pauses that double, half a minute in all.
const firstThrottlePause, lastThrottlePause = 250 * time.Millisecond, 16 * time.Second

func patiently(ctx context.Context, request func() error) error {
	for pause := firstThrottlePause; ; pause *= 2 {
		if err := request(); !throttled(err) || pause > lastThrottlePause || !chans.Sleep(ctx.Done(), pause) {
			return err
		}
	}
}

func throttled(err error) bool {
	answer := minio.ToErrorResponse(err)
	return answer.StatusCode == http.StatusTooManyRequests || answer.Code == "SlowDown" || answer.Code == "SlowDownRead" || answer.Code == "SlowDownWrite"
}

// refused reports whether S3 would give the same request the same answer later.
func refused(err error) bool {
	status := minio.ToErrorResponse(err).StatusCode
	return status/100 == 4 && status != http.StatusRequestTimeout && !throttled(err) || status == http.StatusNotImplemented
}

// resumable is a target that remembers an upload which was cut short.
type resumable interface {
	// unfinished returns the last of the pieces that arrived in a row, and their tags.
	// It has no Upload if there are none. With errUnlisted, none will ever be found.
	unfinished(ctx context.Context, whole Order) (last Order, tags map[int]string, err error)
}

var errUnlisted = errors.New("unfinished uploads cannot be listed")

// unfinished asks S3, so it serves after a restart or a failover too. That the
// parts hold the right bytes is for the reading back to show.
func (b *bucket) unfinished(ctx context.Context, whole Order) (last Order, tags map[int]string, err error) {
	key := b.prefix + whole.Key
	uploads, err := b.uploadsBeneath(ctx, key)
	for _, upload := range uploads {
		if upload.Key == key {
			whole.Upload = upload.UploadID
		}
	}
	last, tags = whole, map[int]string{}
	for page := (minio.ListObjectPartsResult{IsTruncated: whole.Upload != ""}); page.IsTruncated && err == nil; {
		err = patiently(ctx, func() (err error) {
			page, err = b.client.ListObjectParts(ctx, b.name, key, whole.Upload, last.Number, 1000)
			return err
		})
		page.IsTruncated = page.IsTruncated && len(page.ObjectParts) > 0
		for _, part := range page.ObjectParts {
			end := last.end() + part.Size
			if part.PartNumber != last.Number+1 || end > whole.Size || end < whole.Size && (part.Size < minPartBytes || end%blockBytes != 0) {
				return last, tags, nil
			}
			last.Offset, last.Length, last.Number, tags[part.PartNumber] = last.end(), part.Size, part.PartNumber, part.ETag
		}
	}
	if refused(err) {
		err = errUnlisted
	}
	return last, tags, err
}

func (b *bucket) uploadsBeneath(ctx context.Context, prefix string) (uploads []minio.ObjectMultipartInfo, err error) {
	err = patiently(ctx, func() (err error) {
		uploads = nil
		for upload := range b.client.ListIncompleteUploads(ctx, b.name, prefix, true) {
			if upload.Err != nil {
				err = upload.Err
			} else {
				uploads = append(uploads, upload)
			}
		}
		return err
	})
	if err == nil {
		err = ctx.Err() // the listing just stops when its context ends
	}
	return uploads, err
}

// abortBeneath drops the uploads that were kept for a copy that will not be finished.
func (b *bucket) abortBeneath(ctx context.Context, dir string) error {
	uploads, err := b.uploadsBeneath(ctx, b.prefix+dir+"/")
	for _, upload := range uploads {
		if failed := b.client.AbortMultipartUpload(ctx, b.name, upload.Key, upload.UploadID); !refused(failed) && failed != nil {
			return failed
		}
	}
	if refused(err) {
		return nil // then none was kept
	}
	return err
}

// download reads a range of an object. If its connection is cut after some
// progress, it asks for the rest of that same object.
type download struct {
	ctx         context.Context
	bucket      *bucket
	key, tag    string
	offset, end int64 // end is 0 for the object's

	body   io.ReadCloser
	opened int64 // the offset at which body began
}

func (d *download) open() error {
	var options minio.GetObjectOptions
	if d.end > 0 || d.offset > 0 {
		if err := options.SetRange(d.offset, max(d.end-1, 0)); err != nil {
			return err
		}
	}
	if d.tag != "" {
		if err := options.SetMatchETag(d.tag); err != nil {
			return err
		}
	}
	return patiently(d.ctx, func() error {
		body, info, _, err := d.bucket.client.GetObject(d.ctx, d.bucket.name, d.key, options)
		if err == nil {
			d.body, d.tag, d.opened = body, info.ETag, d.offset
		}
		return err
	})
}

func (d *download) Read(p []byte) (int, error) {
	n, err := d.body.Read(p)
	d.offset += int64(n)
	if err == nil || err == io.EOF || d.offset == d.opened || d.offset == d.end || d.tag == "" {
		return n, err
	}
	_ = d.body.Close() // it is broken
	if again := d.open(); again != nil {
		return n, errors.Join(err, again)
	}
	return n, nil
}

func (d *download) Close() error { return d.body.Close() }
