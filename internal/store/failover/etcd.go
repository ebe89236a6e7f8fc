package failover

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	etcd "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/crfs/crfs/internal/store/mirror"
)

// A pair has two keys in etcd:
//
//	/crfs/PAIR/lease    there for as long as a primary holds its lease
//	/crfs/PAIR/record   a record, in JSON
func leaseKey(pair mirror.ID) string  { return "/crfs/" + pair.String() + "/lease" }
func recordKey(pair mirror.ID) string { return "/crfs/" + pair.String() + "/record" }

// record names the copies that hold all that was acknowledged.
type record struct {
	Epoch   uint64 `json:"epoch"`
	Primary string `json:"primary"`
	Mirror  string `json:"mirror"` // empty if it is stale
}

func (r record) String() string {
	text, _ := json.Marshal(r) // it has no field that can fail
	return string(text)
}

func nameOf(node mirror.ID) string {
	if node.IsZero() {
		return ""
	}
	return node.String()
}

func parseName(name string) (node mirror.ID, err error) {
	raw, err := hex.DecodeString(name)
	if err != nil || (name != "" && len(raw) != len(node)) {
		return node, fmt.Errorf("etcd names a copy %q, which is malformed", name)
	}
	copy(node[:], raw)
	return node, nil
}

// observation is both keys at one moment.
type observation struct {
	record         // zero if there is none
	revision int64 // of the record
	leased   bool
	holder   etcd.LeaseID
}

// etcdClient is a connection to etcd.
type etcdClient struct {
	config  etcd.Config
	client  *etcd.Client // with a user, nil until the first read
	timeout time.Duration
}

func checkEndpoints(endpoints []string) error {
	for _, endpoint := range endpoints {
		address := strings.TrimPrefix(strings.TrimPrefix(endpoint, "http://"), "https://")
		if host, port, err := net.SplitHostPort(strings.TrimSuffix(address, "/")); err != nil || host == "" || port == "" || strings.Contains(host+port, "/") {
			return fmt.Errorf("%q is not an etcd endpoint: write it like http://host:2379", endpoint)
		}
	}
	return nil
}

// connectEtcd does not wait for etcd to answer. It takes certificates and
// a user from the variables that etcdctl reads.
func connectEtcd(endpoints []string, timeout time.Duration) (*etcdClient, error) {
	retry := backoff.DefaultConfig
	retry.BaseDelay, retry.MaxDelay = timeout/pollsPerTimeout, timeout/renewalsPerLease
	config := etcd.Config{
		Endpoints: endpoints, Logger: zap.NewNop(),
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: timeout,
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{Backoff: retry, MinConnectTimeout: timeout})},
	}
	files := transport.TLSInfo{TrustedCAFile: os.Getenv("ETCDCTL_CACERT"), CertFile: os.Getenv("ETCDCTL_CERT"), KeyFile: os.Getenv("ETCDCTL_KEY")}
	if !files.Empty() || files.TrustedCAFile != "" {
		var err error
		if config.TLS, err = files.ClientConfig(); err != nil {
			return nil, fmt.Errorf("cannot load the certificates for etcd: %w; check ETCDCTL_CACERT, ETCDCTL_CERT and ETCDCTL_KEY", err)
		}
	}
	r := &etcdClient{config: config, timeout: timeout}
	user, password, _ := strings.Cut(os.Getenv("ETCDCTL_USER"), ":")
	if separate := os.Getenv("ETCDCTL_PASSWORD"); separate != "" {
		user, password = os.Getenv("ETCDCTL_USER"), separate
	}
	switch {
	case (user == "") != (password == ""):
		return nil, errors.New("etcd needs both a user and a password, or neither; check ETCDCTL_USER and ETCDCTL_PASSWORD")
	case user != "":
		r.config.Username, r.config.Password, r.config.DialTimeout = user, password, timeout/3
		return r, nil // the library signs in as it opens, and etcd may be away for now
	}
	return r, r.open()
}

func (r *etcdClient) open() (err error) {
	if r.client == nil {
		if r.client, err = etcd.New(r.config); err != nil {
			return r.explain(err)
		}
	}
	return nil
}

func (r *etcdClient) close() {
	if r.client != nil {
		_ = r.client.Close() // every answer that counts is in
	}
}

// withTimeout bounds one request, so that a member that is cut off costs only part
// of a lease before another is tried.
func (r *etcdClient) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(etcd.WithRequireLeader(ctx), r.timeout/3)
}

func (r *etcdClient) explain(err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("etcd does not answer at %s", strings.Join(r.config.Endpoints, ","))
	}
	return fmt.Errorf("etcd: %w", err)
}

func (r *etcdClient) read(ctx context.Context, pair mirror.ID) (seen observation, err error) {
	if err := r.open(); err != nil {
		return seen, err
	}
	ctx, cancel := r.withTimeout(ctx)
	defer cancel()
	response, err := r.client.Txn(ctx).Then(etcd.OpGet(leaseKey(pair)), etcd.OpGet(recordKey(pair))).Commit()
	if err != nil {
		return seen, r.explain(err)
	}
	for _, kv := range response.Responses[0].GetResponseRange().Kvs {
		seen.leased, seen.holder = true, etcd.LeaseID(kv.Lease)
	}
	for _, kv := range response.Responses[1].GetResponseRange().Kvs {
		if seen.revision = kv.ModRevision; json.Unmarshal(kv.Value, &seen.record) != nil {
			return seen, fmt.Errorf("the key %s in etcd is malformed: delete it", recordKey(pair))
		}
	}
	return seen, nil
}

// swap commits the operations if neither key has changed since it was seen.
func (r *etcdClient) swap(ctx context.Context, pair mirror.ID, seen observation, operations ...etcd.Op) error {
	ctx, cancel := r.withTimeout(ctx)
	defer cancel()
	holder := etcd.Compare(etcd.CreateRevision(leaseKey(pair)), "=", 0)
	if seen.leased {
		holder = etcd.Compare(etcd.LeaseValue(leaseKey(pair)), "=", seen.holder)
	}
	response, err := r.client.Txn(ctx).If(holder, etcd.Compare(etcd.ModRevision(recordKey(pair)), "=", seen.revision)).Then(operations...).Commit()
	switch {
	case err != nil:
		return r.explain(err)
	case !response.Succeeded:
		return errors.New("the other server changed the record first")
	}
	return nil
}

// claim takes the lease, which was seen to be free, and writes next.
func (r *etcdClient) claim(ctx context.Context, pair mirror.ID, seen observation, next record) (*etcdLease, error) {
	granting, cancel := r.withTimeout(ctx)
	defer cancel()
	asked := sinceBoot()
	granted, err := r.client.Grant(granting, int64(r.timeout/time.Second))
	if err != nil {
		return nil, r.explain(err)
	}
	l := startLease(r, pair, granted.ID, next, asked)
	err = r.swap(ctx, pair, seen, etcd.OpPut(leaseKey(pair), next.Primary, etcd.WithLease(granted.ID)), etcd.OpPut(recordKey(pair), next.String()))
	if err != nil {
		l.release()
		return nil, err
	}
	return l, nil
}
