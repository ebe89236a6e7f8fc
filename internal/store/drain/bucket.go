package drain

import (
	"context"
	"crypto/md5"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/s3utils"
)

const (
	maxKeyBytes     = 1024
	singlePartBytes = 16 << 20 // beyond this a file is uploaded in parts
	// S3's limits on one upload.
	minPartBytes, maxParts = 5 << 20, 10_000
	abortTimeout           = 10 * time.Second
)

// bucket is a target in S3.
type bucket struct {
	client       minio.Core
	name, prefix string      // the prefix is empty or ends in a slash
	demandsMD5   atomic.Bool // as one with Object Lock does
}

func openBucket(location string) (target, string, error) {
	name, prefix, _ := strings.Cut(strings.TrimPrefix(location, "s3://"), "/")
	if err := s3utils.CheckValidBucketName(name); err != nil {
		return nil, "", fmt.Errorf("%w; write s3://bucket/prefix", err)
	}
	if prefix = strings.Trim(prefix, "/"); prefix != "" {
		if prefix != path.Clean(prefix) || slices.Contains([]string{".", ".."}, strings.Split(prefix, "/")[0]) || !plainKey(prefix) || len(prefix) > maxKeyBytes/2 {
			return nil, "", errors.New(`the prefix must be a short, plain path without "." or ".."`)
		}
		prefix += "/"
	}
	client, err := connect(dial)
	return &bucket{client: minio.Core{Client: client}, name: name, prefix: prefix}, strings.TrimSuffix("s3://"+name+"/"+prefix, "/"), err
}

// plainKey reports whether every S3 server takes a key as it is. Listings are
// XML, and some servers read a backslash as a separator.
func plainKey(key string) bool {
	return utf8.ValidString(key) && !strings.ContainsFunc(key, func(r rune) bool { return r == '\\' || !unicode.IsPrint(r) })
}

func (b *bucket) canHold(key string) bool {
	return len(b.prefix)+len(key) <= maxKeyBytes && plainKey(key) && !strings.Contains(key+"/", " /") && !strings.Contains(key, "/ ")
}

func (*bucket) shape(size int64) shape {
	least := max(minPartBytes, blocksIn(size/maxParts+1)*blockBytes)
	return shape{leastBytes: least, mostBytes: max(least, singlePartBytes), streams: 4}
}

// begin returns no upload for an object that one request can store.
func (b *bucket) begin(ctx context.Context, key string, several bool) (upload string, err error) {
	if !several {
		return "", nil
	}
	// A crash leaves parts that cost money. Not every policy lets them be listed.
	_ = b.client.RemoveIncompleteUpload(ctx, b.name, b.prefix+key)
	err = patiently(ctx, func() error {
		upload, err = b.client.NewMultipartUpload(ctx, b.name, b.prefix+key, minio.PutObjectOptions{})
		return err
	})
	return upload, err
}

// putPiece sends a checksum only if it must: that takes a second reading, and the drain reads all back anyway.
func (b *bucket) putPiece(ctx context.Context, order Order, content io.ReaderAt) (tag string, err error) {
	if order.Upload == "" && order.Length != order.Size {
		return "", errors.New("the file changed while it was being copied")
	}
	err = patiently(ctx, func() error {
		summed := b.demandsMD5.Load()
		tag, err = b.send(ctx, order, content, summed)
		if !summed && err != nil && strings.Contains(strings.ToLower(minio.ToErrorResponse(err).Message), "content-md5") {
			b.demandsMD5.Store(true)
			tag, err = b.send(ctx, order, content, true)
		}
		return err
	})
	return tag, err
}

func (b *bucket) send(ctx context.Context, order Order, content io.ReaderAt, summed bool) (tag string, err error) {
	var sum string
	if summed {
		hash := md5.New()
		if _, err := io.CopyBuffer(hash, io.NewSectionReader(content, order.Offset, order.Length), make([]byte, blockBytes)); err != nil {
			return "", err
		}
		sum = base64.StdEncoding.EncodeToString(hash.Sum(nil))
	}
	key, piece := b.prefix+order.Key, io.NewSectionReader(content, order.Offset, order.Length)
	if order.Upload == "" {
		_, err = b.client.PutObject(ctx, b.name, key, piece, order.Length, sum, "", minio.PutObjectOptions{DisableContentSha256: order.Length == 0})
		return "", err
	}
	part, err := b.client.PutObjectPart(ctx, b.name, key, order.Upload, order.Number, piece, order.Length, minio.PutObjectPartOptions{Md5Base64: sum})
	return part.ETag, err
}

func (b *bucket) complete(ctx context.Context, whole Order, tags map[int]string) error {
	if whole.Upload == "" {
		return nil
	}
	parts := make([]minio.CompletePart, len(tags))
	for i := range parts {
		parts[i] = minio.CompletePart{PartNumber: i + 1, ETag: tags[i+1]}
	}
	return patiently(ctx, func() error {
		_, err := b.client.CompleteMultipartUpload(ctx, b.name, b.prefix+whole.Key, whole.Upload, parts, minio.PutObjectOptions{})
		return err
	})
}

func (b *bucket) abort(ctx context.Context, whole Order) {
	if whole.Upload != "" {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortTimeout)
		defer cancel()
		_ = b.client.AbortMultipartUpload(ctx, b.name, b.prefix+whole.Key, whole.Upload) // or else the next begin will
	}
}

func (b *bucket) get(ctx context.Context, key string, offset, length int64) (io.ReadCloser, error) {
	body := &download{ctx: ctx, bucket: b, key: b.prefix + key, offset: offset}
	if length > 0 {
		body.end = offset + length
	}
	err := body.open()
	switch minio.ToErrorResponse(err).Code {
	case minio.NoSuchKey:
		return nil, fmt.Errorf("%s: %w", key, errNoObject)
	case minio.InvalidRange:
		return io.NopCloser(strings.NewReader("")), nil
	}
	if err != nil {
		return nil, err
	}
	return body, nil
}

func (b *bucket) list(ctx context.Context, dir string) (map[string]int64, error) {
	sizes := map[string]int64{}
	for object := range b.client.ListObjectsIter(ctx, b.name, minio.ListObjectsOptions{Prefix: b.prefix + dir + "/", Recursive: true}) {
		if object.Err != nil {
			return nil, object.Err
		}
		sizes[strings.TrimPrefix(object.Key, b.prefix)] = object.Size
	}
	return sizes, ctx.Err() // the listing just stops when its context ends
}

func (b *bucket) remove(ctx context.Context, key string) error {
	keys := map[string]int64{key: 0}
	if strings.HasPrefix(key, "data/") {
		err := b.abortBeneath(ctx, key)
		if err == nil {
			keys, err = b.list(ctx, key)
		}
		if err != nil {
			return err
		}
	}
	for key := range keys {
		if err := b.client.RemoveObject(ctx, b.name, b.prefix+key, minio.RemoveObjectOptions{}); err != nil {
			return err
		}
	}
	return nil
}

// sweep has nothing to do: an unfinished upload is resumed, or is dropped by begin or remove.
func (*bucket) sweep(context.Context) error { return nil }

func (*bucket) finish(string, []Entry) error { return nil }
