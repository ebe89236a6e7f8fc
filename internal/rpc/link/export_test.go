package link

import "time"

// WithDialTimeout keeps a short StallTimeout from bounding a dial.
func (o Options) WithDialTimeout(timeout time.Duration) Options {
	o.dialTimeout = timeout
	return o
}

// WithProbeTimeout keeps it from bounding a probe on a new connection.
func (o Options) WithProbeTimeout(timeout time.Duration) Options {
	o.probeTimeout = timeout
	return o
}
