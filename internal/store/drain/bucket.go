package drain

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"path"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/s3utils"
)

const (
	maxKeyBytes     = 1024
	singlePartBytes = 16 << 20 // beyond this a file is uploaded in parts
	// S3's limits on one upload.
	minPartBytes, maxParts = 5 << 20, 10_000
	silenceLimit           = time.Minute
	abortTimeout           = 10 * time.Second
)

// bucket is a target in S3.
type bucket struct {
	client       minio.Core
	name, prefix string // the prefix is empty or ends in a slash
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
	client, err := connect()
	return &bucket{minio.Core{Client: client}, name, prefix}, strings.TrimSuffix("s3://"+name+"/"+prefix, "/"), err
}

func connect() (*minio.Client, error) {
	address := cmp.Or(os.Getenv("AWS_ENDPOINT_URL_S3"), os.Getenv("AWS_ENDPOINT_URL"), "https://s3.amazonaws.com")
	endpoint, err := url.Parse(address)
	if err != nil || endpoint.Host == "" || endpoint.Scheme != "http" && endpoint.Scheme != "https" || strings.Trim(endpoint.Path, "/") != "" {
		return nil, fmt.Errorf("the endpoint %q is not valid; set AWS_ENDPOINT_URL like https://host:port", address)
	}
	keys, err := findCredentials()
	if err != nil {
		return nil, err
	}
	secure := endpoint.Scheme == "https"
	transport, err := minio.DefaultTransport(secure)
	if err != nil {
		return nil, err
	}
	transport.DialContext = dial
	return minio.New(endpoint.Host, &minio.Options{
		Creds: keys, Secure: secure, Transport: transport,
		Region:     cmp.Or(os.Getenv("AWS_REGION"), os.Getenv("AWS_DEFAULT_REGION")),
		MaxRetries: 2, // the callers go on trying, and can show why
	})
}

// findCredentials looks only where the operator points it.
func findCredentials() (*credentials.Credentials, error) {
	if id, secret := os.Getenv("AWS_ACCESS_KEY_ID"), os.Getenv("AWS_SECRET_ACCESS_KEY"); id != "" && secret != "" {
		return credentials.NewStaticV4(id, secret, os.Getenv("AWS_SESSION_TOKEN")), nil
	}
	file := os.Getenv("AWS_SHARED_CREDENTIALS_FILE")
	if file == "" {
		return nil, errors.New("no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_SHARED_CREDENTIALS_FILE")
	}
	keys := credentials.NewFileAWSCredentials(file, "")
	value, err := keys.GetWithContext(nil)
	if err == nil && value.AccessKeyID == "" {
		err = errors.New("the profile has no aws_access_key_id")
	}
	if err != nil {
		return nil, fmt.Errorf("read credentials from %s: %w", file, err)
	}
	return keys, nil
}

// watchedConn fails once nothing has moved for silenceLimit. A limit on whole
// transfers would fail large files on slow links.
type watchedConn struct{ net.Conn }

func dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := (&net.Dialer{Timeout: 10 * time.Second}).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return watchedConn{conn}, nil
}

func (c watchedConn) Read(p []byte) (int, error) {
	if err := c.SetDeadline(time.Now().Add(silenceLimit)); err != nil {
		return 0, err
	}
	return c.Conn.Read(p)
}

func (c watchedConn) Write(p []byte) (int, error) {
	if err := c.SetDeadline(time.Now().Add(silenceLimit)); err != nil {
		return 0, err
	}
	return c.Conn.Write(p)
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
func (b *bucket) begin(ctx context.Context, key string, several bool) (string, error) {
	if !several {
		return "", nil
	}
	// A crash leaves parts that cost money. Not every policy lets them be listed.
	_ = b.client.RemoveIncompleteUpload(ctx, b.name, b.prefix+key)
	return b.client.NewMultipartUpload(ctx, b.name, b.prefix+key, minio.PutObjectOptions{})
}

func (b *bucket) putPiece(ctx context.Context, order Order, content io.ReaderAt) (string, error) {
	key, piece := b.prefix+order.Key, io.NewSectionReader(content, order.Offset, order.Length)
	switch {
	case order.Upload != "":
		part, err := b.client.PutObjectPart(ctx, b.name, key, order.Upload, order.Number, piece, order.Length, minio.PutObjectPartOptions{})
		return part.ETag, err
	case order.Length != order.Size:
		return "", errors.New("the file changed while it was being copied")
	}
	_, err := b.client.Client.PutObject(ctx, b.name, key, piece, order.Length, minio.PutObjectOptions{})
	return "", err
}

func (b *bucket) complete(ctx context.Context, whole Order, tags map[int]string) error {
	if whole.Upload == "" {
		return nil
	}
	parts := make([]minio.CompletePart, len(tags))
	for i := range parts {
		parts[i] = minio.CompletePart{PartNumber: i + 1, ETag: tags[i+1]}
	}
	_, err := b.client.CompleteMultipartUpload(ctx, b.name, b.prefix+whole.Key, whole.Upload, parts, minio.PutObjectOptions{})
	return err
}

func (b *bucket) abort(ctx context.Context, whole Order) {
	if whole.Upload != "" {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortTimeout)
		defer cancel()
		_ = b.client.AbortMultipartUpload(ctx, b.name, b.prefix+whole.Key, whole.Upload) // or else the next begin will
	}
}

func (b *bucket) get(ctx context.Context, key string, offset, length int64) (io.ReadCloser, error) {
	var options minio.GetObjectOptions
	if length > 0 {
		if err := options.SetRange(offset, offset+length-1); err != nil {
			return nil, err
		}
	}
	body, _, _, err := b.client.GetObject(ctx, b.name, b.prefix+key, options)
	switch minio.ToErrorResponse(err).Code {
	case minio.NoSuchKey:
		return nil, fmt.Errorf("%s: %w", key, errNoObject)
	case minio.InvalidRange:
		return io.NopCloser(strings.NewReader("")), nil
	}
	return body, err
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
		var err error
		if keys, err = b.list(ctx, key); err != nil {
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

// sweep has nothing to do: begin drops the unfinished uploads of its own key.
func (*bucket) sweep(context.Context) error { return nil }

func (*bucket) finish(string, []Entry) error { return nil }
