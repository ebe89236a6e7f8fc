package mirror

import (
	"context"
	"errors"
	"fmt"
	"time"
)

const redialsPerTimeout = 20

// supervise keeps the mirror connected and in step, for as long as p leads.
func (p *Primary) supervise() {
	log, timeout := p.copy.options.Logger, p.copy.options.Timeout
	// giveUp is when a current mirror that stays away is recorded as stale.
	giveUp, cause := time.Now().Add(timeout), errors.New("it has not answered since this server started")
	if p.options.Promoted {
		giveUp, cause = time.Now(), errors.New("this server has taken over from it")
	}
	var store Contents
	for reported := ""; p.ctx.Err() == nil; {
		within := timeout
		if p.options.Arbiter != nil && !p.copy.Label().Degraded() {
			if within = time.Until(giveUp); within <= 0 {
				_ = p.degrade(cause) // a failure has deposed p
				continue
			}
		}
		if p.copy.Label().Degraded() && store == nil {
			select {
			case store = <-p.opened:
			case <-p.ctx.Done():
				return
			}
		}
		var heard time.Time
		if heard, cause = p.runConnection(within, store); !heard.IsZero() {
			giveUp, reported = heard.Add(timeout), ""
		}
		switch {
		case errors.Is(cause, ErrSuperseded):
			p.depose(cause)
		case p.ctx.Err() != nil || cause == nil || cause.Error() == reported:
		case p.copy.Label().Degraded():
			log.Warn("serving without a mirror", "cause", cause)
		case p.options.Arbiter != nil:
			log.Warn("lost the mirror; writes wait a moment for it", "cause", cause)
		default:
			log.Error("lost the mirror; writes wait until it returns, or until `crfsd detach`", "cause", cause)
		}
		if cause != nil {
			reported = cause.Error()
		}
		p.pause(timeout / redialsPerTimeout)
	}
}

// pause waits before the next attempt, and lets an operator step in.
func (p *Primary) pause(delay time.Duration) {
	select {
	case <-p.ctx.Done():
	case <-time.After(delay):
	case answer := <-p.detach:
		answer <- p.degrade(errors.New("an operator detached it"))
	}
}

// runConnection connects, brings the mirror into step, and stays until the connection
// ends. If the mirror was in step, it returns when that last answered.
func (p *Primary) runConnection(within time.Duration, store Contents) (heard time.Time, err error) {
	out, err := p.copy.connect(p.ctx, within, p.format.Load())
	if err != nil {
		return time.Time{}, err
	}
	watched := make(chan time.Time)
	go func() { watched <- out.watch() }()
	switch label := p.copy.Label(); {
	case label.Degraded():
		err = p.catchUp(out, store)
	case out.helloReply.node != label.Mirror:
		err = errors.New("the other server has a new medium, and the one that was current might still be promoted")
	case !out.helloReply.whole:
		err = errors.New("it says that it is stale")
		_ = p.degrade(err) // a failure has deposed p
	default:
		err = p.resume(out)
	}
	if err == nil {
		err = p.tellArbiter(out.helloReply.node)
	}
	if err == nil {
		p.update(func() { p.current = true })
		p.copy.options.Logger.Info("the mirror is current", "writes", out.describe())
		<-out.ctx.Done()
	}
	out.end(err)
	heard = <-watched
	p.update(func() { p.out, p.current = nil, false })
	if p.copy.Label().Degraded() {
		p.forget()
		p.pause(p.copy.options.Timeout) // another catch-up would compare everything again
	}
	if err != nil {
		return time.Time{}, err
	}
	return heard, context.Cause(out.ctx)
}

func (o *outbound) describe() string {
	switch {
	case o.native:
		return "RDMA WRITE and native FLUSH"
	case o.oneSided != nil:
		return "RDMA WRITE and flush by request"
	default:
		return "payloads and flush by request"
	}
}

// degrade records that the mirror is stale, and lets the store go on.
func (p *Primary) degrade(cause error) error {
	if p.copy.Label().Degraded() {
		return nil
	}
	err := p.tellArbiter(ID{})
	if err == nil {
		err = p.relabel(ID{})
	}
	if err != nil {
		return err
	}
	p.forget()
	p.copy.counts.losses.Add(1)
	p.copy.options.Logger.Warn("the mirror is stale; running degraded, with one copy of new writes", "cause", cause)
	return nil
}

// forget stops fences from waiting for the mirror.
func (p *Primary) forget() {
	p.update(func() { p.settled, p.needed, p.unflushed = true, false, nil })
}

func (p *Primary) tellArbiter(mirror ID) (err error) {
	if p.options.Arbiter != nil {
		if err = p.options.Arbiter.SetMirror(p.ctx, mirror); err != nil {
			p.depose(err)
		}
	}
	return err
}

func (p *Primary) relabel(mirror ID) error {
	err := p.copy.Relabel(func(l *Label) { l.Mirror = mirror })
	if err != nil {
		p.depose(fmt.Errorf("%w: %w", ErrMediumFailed, err))
	}
	return err
}

// Detach gives up a mirror that is away, so that writes go on. The mirror does
// not learn that it is stale until it returns, and then catches up.
func (p *Primary) Detach(ctx context.Context) error {
	answer := make(chan error, 1)
	for !p.copy.Label().Degraded() {
		if p.State() == InStep {
			return errors.New("the mirror is connected and current: stop it first")
		}
		select {
		case p.detach <- answer:
			return <-answer
		case <-time.After(p.copy.options.Timeout / redialsPerTimeout):
		case <-p.ctx.Done():
			return p.Err()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}
