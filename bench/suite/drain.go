package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/crfs/crfs/bench"
)

const (
	// S3 shares the two cores, so the drain gets slower links than the other steps.
	drainMegabits = 80
	s3Address     = bridgeAddress + ":8333"
	s3Bucket      = "checkpoints"
	s3Identities  = `{"identities": [{"name": "bench", "actions": ["Admin", "Read", "Write", "List"],
	"credentials": [{"accessKey": "bench", "secretKey": "bench-secret"}]}]}`
)

// startS3 runs SeaweedFS on the bridge, and points the servers that start later at it.
func (s *suite) startS3() error {
	dir, err := s.tempDir("s3")
	if err = errors.Join(err, s.openBridge()); err != nil {
		return err
	}
	weed := exec.Command("weed", strings.Fields(fmt.Sprintf(`server -ip=%[2]s -ip.bind=%[2]s -dir=%[1]s -master.peers=none -master.telemetry=false
		-master.volumeSizeLimitMB=1024 -volume.max=32 -volume.minFreeSpace=0 -filer.localSocket=%[1]s/filer
		-s3 -s3.localSocket=%[1]s/s3 -s3.config=%[1]s/s3.json -s3.port.iceberg=0`, dir, bridgeAddress))...)
	weed.Dir, weed.Env = dir, append(os.Environ(), "WEED_MASTER_VOLUME_GROWTH_COPY_1=1")
	if err := errors.Join(os.WriteFile(dir+"/s3.json", []byte(s3Identities), 0o600), weed.Start()); err != nil {
		return fmt.Errorf("%w; install seaweedfs from conda-forge", err)
	}
	s.cleanups = append(s.cleanups, func() error { return kill(weed) })
	for name, value := range map[string]string{"ENDPOINT_URL": "http://" + s3Address, "REGION": "us-east-1", "ACCESS_KEY_ID": "bench", "SECRET_ACCESS_KEY": "bench-secret"} {
		err = errors.Join(err, os.Setenv("AWS_"+name, value))
	}
	client, clientErr := minio.New(s3Address, &minio.Options{Creds: credentials.NewEnvAWS(), Region: "us-east-1"})
	if err = errors.Join(err, clientErr); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(s.ctx, time.Minute)
	defer cancel()
	for {
		_ = client.MakeBucket(ctx, s3Bucket, minio.MakeBucketOptions{}) // it fails once the bucket exists
		if _, err = client.PutObject(ctx, s3Bucket, "probe", strings.NewReader("x"), 1, minio.PutObjectOptions{}); err == nil || ctx.Err() != nil {
			return err
		}
		time.Sleep(100 * time.Millisecond)
	}
}

// drainOut times a checkpoint from its commit until its copy has been read back.
func (s *suite) drainOut() error {
	if err := s.startS3(); err != nil {
		return err
	}
	plan := func(servers int) clusterPlan {
		plan := s.limitedCluster(servers)
		plan.megabits, plan.nameFlags = drainMegabits, []string{"--drain", fmt.Sprint("s3://", s3Bucket, "/", servers)}
		return plan
	}
	return s.onClusters(plan, func(c *cluster, j libcJob) ([]bench.Result, error) {
		if _, err := s.timerOf("write", j)(); err != nil {
			return nil, err
		}
		drained, err := c.overLinks("drain", j, sent, func() (float64, error) {
			start := time.Now()
			_, err := s.output("", s.program("crfs"), "commit", j.dir)
			if err == nil {
				_, err = s.output("", s.program("crfs"), "wait", j.dir)
			}
			return time.Since(start).Seconds(), err
		})
		return []bench.Result{drained}, err
	})
}
