package rig

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/crfs/crfs/internal/testenv"
)

const s3Identities = `{"identities": [{"name": "test", "actions": ["Admin", "Read", "Write", "List"],
	"credentials": [{"accessKey": "test", "secretKey": "test-secret"}]}]}`

// S3 is a SeaweedFS server on loopback, with one empty bucket.
type S3 struct {
	Bucket string
	Env    []string // tells a drain where it is, and how to sign in
	Client *minio.Client
}

// S3Env is the environment that points a drain at a loopback port.
func S3Env(port int) []string {
	endpoint := fmt.Sprintf("http://127.0.0.1:%d", port)
	return []string{
		"AWS_ENDPOINT_URL=" + endpoint, "AWS_ENDPOINT_URL_S3=" + endpoint, "AWS_REGION=us-east-1",
		"AWS_ACCESS_KEY_ID=test", "AWS_SECRET_ACCESS_KEY=test-secret", "AWS_SESSION_TOKEN=",
		// Whatever this host is, no test may ask its metadata service.
		"AWS_WEB_IDENTITY_TOKEN_FILE=", "AWS_ENDPOINT_URL_STS=", "AWS_EC2_METADATA_SERVICE_ENDPOINT=", "CRFS_S3_CONTAINER_ENDPOINT=",
		"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI=", "AWS_CONTAINER_CREDENTIALS_FULL_URI=", "CRFS_S3_ADDRESSING=",
	}
}

// ServeS3 starts an S3 server and waits until it has stored an object. For 15 s
// from its start it may still hold up other writes, so start it early.
func ServeS3(t testing.TB) S3 {
	t.Helper()
	weed, dir, port := testenv.Program(t, "weed", "seaweedfs from conda-forge"), testenv.Dir(t), FreePort(t)
	if err := os.WriteFile(dir+"/s3.json", []byte(s3Identities), 0o600); err != nil {
		t.Fatal(err)
	}
	args := strings.Fields(fmt.Sprintf(`server -ip=127.0.0.1 -ip.bind=127.0.0.1 -dir=%[1]s
		-master.peers=none -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=32 -volume.minFreeSpace=0
		-filer.localSocket=%[1]s/filer -s3 -s3.localSocket=%[1]s/s3 -s3.config=%[1]s/s3.json -s3.port.iceberg=0 -s3.port=%[2]d`, dir, port))
	for _, flag := range strings.Fields("master.port master.port.grpc volume.port volume.port.grpc filer.port filer.port.grpc s3.port.grpc") {
		args = append(args, fmt.Sprintf("-%s=%d", flag, FreePort(t)))
	}
	server := Launch{Dir: dir, Env: []string{"WEED_MASTER_VOLUME_GROWTH_COPY_1=1"}}.Start(t, weed, args...)
	client, err := minio.New(fmt.Sprintf("127.0.0.1:%d", port), &minio.Options{
		Creds: credentials.NewStaticV4("test", "test-secret", ""), Region: "us-east-1", MaxRetries: 1,
	})
	if err != nil {
		t.Fatal(err)
	}
	s3 := S3{Bucket: "checkpoints", Env: S3Env(port), Client: client}
	Eventually(t, "the S3 server stores an object", func() bool {
		if !server.Running() {
			t.Fatalf("%s has ended", server)
		}
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		_ = client.MakeBucket(ctx, s3.Bucket, minio.MakeBucketOptions{}) // it fails once the bucket exists
		_, err := client.PutObject(ctx, s3.Bucket, "probe", strings.NewReader("probe"), 5, minio.PutObjectOptions{})
		return err == nil && client.RemoveObject(ctx, s3.Bucket, "probe", minio.RemoveObjectOptions{}) == nil
	})
	return s3
}
