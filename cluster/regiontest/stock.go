package regiontest

import (
	"net/http"
	"sync"
)

var defaultTransport sync.Mutex

func init() { http.DefaultClient.Transport = http.DefaultTransport }

// NewStockClient calls a constructor of the stock Go clients. Those keep or copy the process's default transport and
// write to it, which races with every parallel test, so each is shown one of its own.
func NewStockClient[Options, Client any](build func(Options) (Client, error), options Options) (Client, error) {
	defaultTransport.Lock()
	defer defaultTransport.Unlock()
	shared := http.DefaultTransport
	defer func() { http.DefaultTransport = shared }()
	http.DefaultTransport = shared.(*http.Transport).Clone()
	return build(options)
}
