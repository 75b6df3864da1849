package main

import (
	"context"
	"fmt"
	"net/http"
	"strings"
)

// These loads grow what every node knows of a tenant, or fill several parts of the budget at once.

func manyNamespaces(ctx context.Context, n *node, s size) (string, error) {
	made, err := untilRefused(ctx, s.budget>>13, 4, func(ctx context.Context, i int) error {
		namespace := fmt.Sprint("public/many-", i)
		if _, err := n.call(ctx, http.MethodPut, "/admin/v2/namespaces/"+namespace, ""); err != nil {
			return err
		}
		_, err := n.call(ctx, http.MethodPut, fmt.Sprint("/admin/v2/namespaces/", namespace, "/property/p/", strings.Repeat("v", 4000)), "")
		return err
	})
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("refused after %d namespaces", made), n.serveAnother(ctx, "namespaces")
}

func manySchemas(ctx context.Context, n *node, s size) (string, error) {
	made, err := untilRefused(ctx, s.budget>>13, 32, func(ctx context.Context, i int) error {
		path := fmt.Sprint("/admin/v2/schemas/public/default/", strings.Repeat("t", 1000), i%2000, "/schema")
		_, err := n.call(ctx, http.MethodPost, path, fmt.Sprintf(
			`{"type": "AVRO", "schema": "{\"type\": \"record\", \"name\": \"R\", \"fields\": [{\"name\": \"f%d\", \"type\": \"int\", \"default\": 0}]}"}`, i))
		return err
	})
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("refused after %d versions", made), n.serveAnother(ctx, "schemas")
}

// crowded has one tenant fill its shares, and another then fill the buffers.
func crowded(ctx context.Context, n *node, s size) (string, error) {
	for _, hold := range []load{unackedMessages, delayedMessages, heavyConsumers, manyNamespaces} {
		if _, err := hold(ctx, n, s); err != nil {
			return "", err
		}
	}
	// The node may now be short of memory, and then takes 1,000 connections. The scenario short goes on until it refuses.
	s.connections = 800
	s.namespace = "sample/crowded"
	if _, err := n.call(ctx, http.MethodPut, "/admin/v2/namespaces/"+s.namespace, ""); err != nil {
		return "", err
	}
	return together(idleConnections, unreadSockets, largeMessages, longBacklog)(ctx, n, s)
}

// heavyConnections holds memory that no share counts, so that only the node's own measurement can stop it.
// Each connection has begun a frame that is too small to wait for room, and does not finish it.
func heavyConnections(ctx context.Context, n *node, s size) (string, error) {
	if _, err := heavyConsumers(ctx, n, s); err != nil {
		return "", err
	}
	begun := append([]byte{0, 0, 0x7f, 0}, zeros[:0x7e00]...)
	made, err := untilRefused(ctx, s.budget>>14, 16, func(ctx context.Context, _ int) error {
		r, err := n.openSocket(ctx)
		if err != nil {
			return err
		}
		n.atEnd(func() { r.Close() })
		_, err = r.Write(begun)
		return err
	})
	return fmt.Sprintf("refused after %d connections", made), err
}
