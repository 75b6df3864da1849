package main

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime/pprof"
	"sync"
	"time"
)

// startProfiles profiles the client until stop, and Geminga's nodes for the length of a timed part.
func (t *trial) startProfiles(ctx context.Context) (stop func()) {
	warn := func(err error) {
		if err != nil {
			fmt.Fprintln(os.Stderr, "no profile:", err)
		}
	}
	path := func(of string) string { return filepath.Join(t.out, t.name+"-"+of+".prof") }
	var fetches sync.WaitGroup
	if g, ok := t.server.(*gemingaServer); ok {
		for _, node := range g.nodes() {
			for route, suffix := range map[string]string{"profile": "", "allocs": "-allocs"} {
				fetches.Go(func() {
					var profile []byte
					err := call(ctx, http.MethodGet, fmt.Sprintf("%s/debug/pprof/%s?seconds=%d", node.HTTP, route, max(t.duration/time.Second, 1)), &profile)
					if err == nil {
						err = os.WriteFile(path(node.Name+suffix), profile, 0o644)
					}
					warn(err)
				})
			}
		}
	}
	file, err := os.Create(path("client"))
	if err != nil {
		warn(err)
		return fetches.Wait
	}
	warn(pprof.StartCPUProfile(file))
	return func() {
		pprof.StopCPUProfile()
		warn(file.Close())
		fetches.Wait()
	}
}
