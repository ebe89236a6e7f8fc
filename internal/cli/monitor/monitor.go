// Package monitor shows a running program to its operator: Prometheus metrics,
// a health check and pprof over HTTP, and the same counters as a table.
//
// A layer reports through a plain struct. Its fields' json tags name the
// metrics, its help tags explain them, and a name that ends in _total counts. In a
// list of structs, a first field with a label tag gives the others that label.
package monitor

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/pprof"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// Endpoint is an HTTP address. Listening is apart from serving so that a
// program can fail on a bad address before it has changed anything.
type Endpoint struct {
	listener net.Listener
	server   http.Server
}

// Listen takes address.
func Listen(address string) (*Endpoint, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("serve metrics: %w; give --metrics a free HOST:PORT", err)
	}
	return &Endpoint{listener, http.Server{ReadHeaderTimeout: 10 * time.Second, IdleTimeout: time.Minute}}, nil
}

// Serve answers /metrics, /healthz and /debug/pprof/ in the background. Metric
// names start with program.
func (e *Endpoint) Serve(program string, sample func() []Sample, health func() error) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		collector{program, sample},
	)
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if err := health(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ok\n") // the asker is gone
	})
	mux.HandleFunc("/debug/pprof/", pprof.Index)
	mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	e.server.Handler = mux
	go func() {
		if err := e.server.Serve(e.listener); !errors.Is(err, http.ErrServerClosed) {
			slog.Error("metrics are no longer served", "error", err)
		}
	}()
}

// Close gives the address up.
func (e *Endpoint) Close() {
	// Whichever comes second finds the listener closed.
	_, _ = e.server.Close(), e.listener.Close()
}

type collector struct {
	program string
	sample  func() []Sample
}

// Describe names nothing, since which metrics exist depends on the connection.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	for _, sample := range c.sample() {
		name, kind, value := c.program+"_"+sample.Name, prometheus.GaugeValue, sample.Value
		labels := prometheus.Labels{}
		if sample.Label != "" {
			labels[sample.Label] = strings.ToValidUTF8(sample.LabelValue, "?")
		}
		if sample.Counts() {
			kind = prometheus.CounterValue
		} else if sample.Text != "" {
			name, value, labels["value"] = name+"_info", 1, strings.ToValidUTF8(sample.Text, "?")
		}
		description := prometheus.NewDesc(name, sample.Help, nil, labels)
		metric, err := prometheus.NewConstMetric(description, kind, value)
		if err != nil {
			metric = prometheus.NewInvalidMetric(description, err)
		}
		metrics <- metric
	}
}
