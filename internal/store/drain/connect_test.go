package drain

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// cloud stands in for S3, and for each service that gives credentials.
type cloud struct {
	*httptest.Server
	mu     sync.Mutex
	issued int
	seen   *http.Request // by S3
}

func newCloud(t *testing.T) *cloud {
	c := &cloud{}
	c.Server = httptest.NewServer(c)
	t.Cleanup(c.Close)
	setEnv(t, rig.S3Env(c.Listener.Addr().(*net.TCPAddr).Port)...)
	setEnv(t, "AWS_SHARED_CREDENTIALS_FILE=", "AWS_EC2_METADATA_DISABLED=", "AWS_CONTAINER_AUTHORIZATION_TOKEN=", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=")
	return c
}

// ServeHTTP issues credentials that have expired at first, and then lasting ones.
func (c *cloud) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	issue := func(format, name string) {
		c.issued++
		_, _ = fmt.Fprintf(w, format, fmt.Sprint(name, c.issued), time.Now().Add(time.Duration(2*c.issued-3)*time.Hour).UTC().Format(time.RFC3339))
	}
	const asJSON = `{"Code": "Success", "AccessKeyId": %q, "SecretAccessKey": "s", "Token": "session", "Expiration": %q}`
	const roles = "/latest/meta-data/iam/security-credentials/"
	switch path, hasToken := r.URL.Path, r.Header.Get("X-aws-ec2-metadata-token") == "v2"; {
	case strings.HasSuffix(path, "/key"):
		c.seen = r
		w.WriteHeader(http.StatusNoContent)
	case path == "/latest/api/token" && r.Method == http.MethodPut:
		_, _ = io.WriteString(w, "v2")
	case path == roles && hasToken:
		_, _ = io.WriteString(w, "drainer")
	case path == roles+"drainer" && hasToken:
		issue(asJSON, "instance")
	case path == "/task" || path == "/pod" && r.Header.Get("Authorization") == "identity":
		issue(asJSON, path[1:])
	case r.FormValue("WebIdentityToken") == "identity" && r.FormValue("RoleArn") == "arn:drainer":
		issue(`<AssumeRoleWithWebIdentityResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/"><AssumeRoleWithWebIdentityResult><Credentials>
			<AccessKeyId>%s</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>session</SessionToken><Expiration>%s</Expiration>
			</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>`, "web")
	default:
		w.WriteHeader(http.StatusForbidden)
	}
}

// connect returns a client that can reach nothing but the stand-in, which also has the given names.
func (c *cloud) connect(t *testing.T, names ...string) (*minio.Client, error) {
	return connect(func(ctx context.Context, network, address string) (net.Conn, error) {
		if own := c.Listener.Addr().String(); address == own || slices.Contains(names, address) {
			return dial(ctx, network, own)
		}
		t.Errorf("it tried to reach %s", address)
		return nil, os.ErrPermission
	})
}

func (c *cloud) request(t *testing.T, client *minio.Client) *http.Request {
	t.Helper()
	check(t, client.RemoveObject(t.Context(), "bucket", "key", minio.RemoveObjectOptions{}))
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.seen
}

func TestRolesAreAssumedAndRenewed(t *testing.T) {
	token := testenv.Dir(t) + "/token"
	check(t, os.WriteFile(token, []byte("identity"), 0o600))
	for name, env := range map[string]string{
		"instance": "AWS_EC2_METADATA_SERVICE_ENDPOINT=URL/",
		"task":     "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI=/task CRFS_S3_CONTAINER_ENDPOINT=URL",
		"pod":      "AWS_CONTAINER_CREDENTIALS_FULL_URI=URL/pod AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=" + token,
		"web":      "AWS_ENDPOINT_URL_STS=URL AWS_ROLE_ARN=arn:drainer AWS_WEB_IDENTITY_TOKEN_FILE=" + token,
	} {
		t.Run(name, func(t *testing.T) {
			c := newCloud(t)
			setEnv(t, strings.Fields("AWS_ACCESS_KEY_ID= "+strings.ReplaceAll(env, "=URL", "="+c.URL))...)
			client, err := c.connect(t)
			check(t, err)
			for _, issued := range []int{1, 2, 2} {
				seen := c.request(t, client).Header
				if !strings.Contains(seen.Get("Authorization"), fmt.Sprint("Credential=", name, issued, "/")) || seen.Get("X-Amz-Security-Token") != "session" {
					t.Errorf("wanted credentials number %d, and S3 saw %v", issued, seen)
				}
			}
		})
	}
}

func TestNoMetadataAddressIsGuessed(t *testing.T) {
	for env, want := range map[string]string{
		"": "no credentials",
		"AWS_EC2_METADATA_SERVICE_ENDPOINT=URL AWS_EC2_METADATA_DISABLED=true": "no credentials",
		"AWS_EC2_METADATA_SERVICE_ENDPOINT=/":                                  "set AWS_EC2_METADATA_SERVICE_ENDPOINT to",
		"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI=/task":                         "set CRFS_S3_CONTAINER_ENDPOINT to",
		"AWS_CONTAINER_CREDENTIALS_FULL_URI=URL/pod":                           "get the role's credentials: 403",
	} {
		t.Run(env, func(t *testing.T) {
			c := newCloud(t)
			setEnv(t, strings.Fields("AWS_ACCESS_KEY_ID= "+strings.ReplaceAll(env, "=URL", "="+c.URL))...)
			client, err := c.connect(t)
			if err == nil {
				err = client.RemoveObject(t.Context(), "bucket", "key", minio.RemoveObjectOptions{})
			}
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %q", err, want)
			}
		})
	}
}

func TestBucketAddressing(t *testing.T) {
	c := newCloud(t)
	t.Setenv("AWS_ENDPOINT_URL_S3", "http://localhost:9000")
	for _, proxy := range []string{"HTTP_PROXY", "http_proxy"} {
		t.Setenv(proxy, "")
	}
	for style, want := range map[string]string{"": "localhost:9000/bucket/key", "path": "localhost:9000/bucket/key", "virtual": "bucket.localhost:9000/key"} {
		t.Setenv("CRFS_S3_ADDRESSING", style)
		client, err := c.connect(t, "localhost:9000", "bucket.localhost:9000")
		check(t, err)
		if seen := c.request(t, client); seen.Host+seen.URL.Path != want {
			t.Errorf("%q asked for %s%s", style, seen.Host, seen.URL.Path)
		}
	}
	t.Setenv("CRFS_S3_ADDRESSING", "dns")
	if _, err := c.connect(t); err == nil {
		t.Error("an unknown style was taken")
	}
}
