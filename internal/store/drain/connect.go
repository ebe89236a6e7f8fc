package drain

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
)

const silenceLimit, credentialsTimeout = time.Minute, 10 * time.Second

type dialer func(ctx context.Context, network, address string) (net.Conn, error)

var addressing = map[string]minio.BucketLookupType{"": minio.BucketLookupAuto, "virtual": minio.BucketLookupDNS, "path": minio.BucketLookupPath}

// connect makes a client as the environment says. It sends nothing yet.
func connect(dial dialer) (*minio.Client, error) {
	address := cmp.Or(os.Getenv("AWS_ENDPOINT_URL_S3"), os.Getenv("AWS_ENDPOINT_URL"), "https://s3.amazonaws.com")
	endpoint, err := url.Parse(address)
	if err != nil || !isHTTP(endpoint) || strings.Trim(endpoint.Path, "/") != "" {
		return nil, fmt.Errorf("the endpoint %q is not valid; set AWS_ENDPOINT_URL like https://host:port", address)
	}
	lookup, known := addressing[os.Getenv("CRFS_S3_ADDRESSING")]
	if !known {
		return nil, errors.New("CRFS_S3_ADDRESSING is virtual or path")
	}
	keys, err := findCredentials(dial)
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
		Creds: keys, Secure: secure, Transport: transport, BucketLookup: lookup,
		Region:     cmp.Or(os.Getenv("AWS_REGION"), os.Getenv("AWS_DEFAULT_REGION")),
		MaxRetries: 2, // the callers go on trying, and can show why
	})
}

func isHTTP(u *url.URL) bool { return u.Host != "" && (u.Scheme == "http" || u.Scheme == "https") }

// findCredentials looks only where the operator points it. The library's Chain
// would hide each provider's error, and go on without credentials.
func findCredentials(dial dialer) (*credentials.Credentials, error) {
	if id, secret := os.Getenv("AWS_ACCESS_KEY_ID"), os.Getenv("AWS_SECRET_ACCESS_KEY"); id != "" && secret != "" {
		return credentials.NewStaticV4(id, secret, os.Getenv("AWS_SESSION_TOKEN")), nil
	}
	file := os.Getenv("AWS_SHARED_CREDENTIALS_FILE")
	if file == "" {
		return roleCredentials(dial)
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

// roleCredentials has the library fetch and renew temporary ones. The cases are in
// its order. It is always told a metadata service's address, and never guesses one.
func roleCredentials(dial dialer) (*credentials.Credentials, error) {
	transport := &http.Transport{DialContext: dial, DisableKeepAlives: true} // a proxy would have another role
	role := &credentials.IAM{Client: &http.Client{Transport: transport, Timeout: credentialsTimeout}}
	relative, instance := os.Getenv("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"), os.Getenv("AWS_EC2_METADATA_SERVICE_ENDPOINT")
	var variable string
	switch {
	case os.Getenv("AWS_WEB_IDENTITY_TOKEN_FILE") != "":
		transport.Proxy, role.Region = http.ProxyFromEnvironment, os.Getenv("AWS_DEFAULT_REGION")
		variable, role.Endpoint = "AWS_ENDPOINT_URL_STS", cmp.Or(os.Getenv("AWS_ENDPOINT_URL_STS"), os.Getenv("AWS_ENDPOINT_URL"))
		if role.Endpoint == "" {
			return credentials.New(explainedRole{role}), nil // Amazon's, which is no metadata service
		}
	case relative != "":
		variable = "CRFS_S3_CONTAINER_ENDPOINT"
		role.Endpoint = strings.TrimSuffix(os.Getenv(variable), "/") + relative
	case os.Getenv("AWS_CONTAINER_CREDENTIALS_FULL_URI") != "":
		variable = "AWS_CONTAINER_CREDENTIALS_FULL_URI"
		role.Endpoint = os.Getenv(variable)
	case instance != "" && !strings.EqualFold(os.Getenv("AWS_EC2_METADATA_DISABLED"), "true"):
		variable, role.Endpoint = "AWS_EC2_METADATA_SERVICE_ENDPOINT", strings.TrimSuffix(instance, "/")
	default:
		return nil, errors.New("no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_SHARED_CREDENTIALS_FILE, " +
			"or for an instance's role AWS_EC2_METADATA_SERVICE_ENDPOINT")
	}
	if endpoint, err := url.Parse(role.Endpoint); err != nil || !isHTTP(endpoint) {
		return nil, fmt.Errorf("set %s to the URL of the service that gives credentials", variable)
	}
	return credentials.New(explainedRole{role}), nil
}

// explainedRole keeps a failure to get credentials from reading as one of S3's.
type explainedRole struct{ *credentials.IAM }

func (r explainedRole) RetrieveWithCredContext(cc *credentials.CredContext) (credentials.Value, error) {
	value, err := r.IAM.RetrieveWithCredContext(cc)
	if err != nil {
		err = fmt.Errorf("get the role's credentials: %w", err)
	}
	return value, err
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
