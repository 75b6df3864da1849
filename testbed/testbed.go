// Package testbed runs a multi-region deployment on one machine and injects faults into it. It
// knows the server only as a user does: as a binary, a configuration file and a stock client.
package testbed

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/deployment"
	"github.com/geminga-mq/geminga/testbed/internal/proxy"
)

// ErrUsage matches an error that lies in what was asked for, such as an unknown verb or target.
var ErrUsage = errors.New("wrong usage")

type usageError struct{ error }

func (usageError) Is(target error) bool { return target == ErrUsage }

// Options describe a deployment.
type Options struct {
	// Binary is the geminga program that runs the nodes.
	Binary string
	// Command is what a user types to run that program. It starts the suggestions that Up prints.
	Command string
	// Dir holds the nodes' configuration, logs and data.
	Dir string
	// Regions names the regions. Nil means those that Dir holds, or else three.
	Regions []string
	// Nodes is the number in each region: 1, or 3 and more. Nil means as many as Dir holds, or else 1.
	Nodes *int
	// BasePort is the first node's Pulsar port, or 0 for free ports. Nil means as last time in Dir, or else 6650.
	BasePort *int
	// RTT is added to every round trip between regions.
	RTT time.Duration
	// Bandwidth, such as 10Mbit, limits each direction between two regions. Empty is no limit.
	Bandwidth string
	// Output is told the addresses, and Warnings what goes wrong without ending the deployment.
	Output, Warnings io.Writer
}

func (o Options) check() error {
	nodes := 1
	if o.Nodes != nil {
		nodes = *o.Nodes
	}
	if err := deployment.CheckNodes(nodes); err != nil {
		return usageError{err}
	}
	switch {
	case o.BasePort != nil && (*o.BasePort < 0 || *o.BasePort > 65535):
		return usageError{fmt.Errorf("the base port cannot be %d: a port is a number up to 65535", *o.BasePort)}
	case o.Regions != nil:
		if err := deployment.CheckRegions(o.Regions, nodes); err != nil {
			return usageError{err}
		}
	}
	return nil
}

// Up runs a deployment until ctx ends, then stops every node.
func Up(ctx context.Context, options Options) error {
	if err := options.check(); err != nil {
		return err
	}
	bandwidth, err := proxy.ParseBandwidth(options.Bandwidth)
	if err != nil && options.Bandwidth != "" {
		return usageError{err}
	}
	began := time.Now()
	d, err := deployment.Start(ctx, deployment.Options{
		Binary: options.Binary, Dir: options.Dir, Regions: options.Regions, Nodes: options.Nodes,
		BasePort: options.BasePort, RTT: options.RTT, Bandwidth: bandwidth, Warnings: options.Warnings,
	})
	if ctx.Err() != nil && err != nil {
		return nil
	} else if err != nil {
		return err
	}
	defer func() {
		if err := d.Close(); err != nil {
			fmt.Fprintf(options.Warnings, "geminga: %v\n", err)
		}
	}()

	// The proof comes before testbed.json, or a script's first fault could get in its way.
	report := report{options: options, regions: d.Regions(), restored: d.Restored, startup: time.Since(began)}
	report.arrivals, err = prove(ctx, report.regions, options.RTT)
	if ctx.Err() != nil {
		return nil
	} else if err != nil && !d.Restored {
		return err
	} else if err != nil {
		// An admin may have changed or deleted the namespace since, and must still get the data back.
		fmt.Fprintf(options.Warnings, "geminga: %v\n", err)
	}
	report.print()
	if err := d.Publish(); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}

// Fault injects a fault into the deployment that Up runs in dir, and returns once it is in effect.
// The verbs are kill, stop, start, pause, resume, cut, cut-one-way, isolate, heal, wipe and corrupt.
// A target is a node's name, or a region's for all its nodes. The remark, if any, is for the user.
func Fault(ctx context.Context, dir, verb string, targets ...string) (remark string, err error) {
	remark, err = deployment.Send(ctx, dir, deployment.Fault{Verb: verb, Targets: targets})
	if errors.As(err, new(deployment.InvalidError)) {
		return "", usageError{err}
	}
	return remark, err
}
