package main

import (
	"context"
	"net/http"

	"github.com/geminga-mq/geminga/testbed/internal/jvm"
)

// pulsarServer is Apache Pulsar's standalone: a broker, a bookie and their metadata in one JVM, which is its smallest form.
type pulsarServer struct {
	pulsarAPI
	peerNodes
}

func startPulsar(ctx context.Context, classPath, dir string, _ shape) (_ server, err error) {
	p := new(pulsarServer)
	p.peerNodes, err = newPeerNodes(dir, 1)
	if err != nil {
		return nil, err
	}
	if err := p.start(ctx, classPath); err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

func (p *pulsarServer) start(ctx context.Context, classPath string) error {
	node := p.peerNodes[0]
	args, err := jvm.Pulsar{
		ClassPath: classPath, Dir: node.dir, BrokerPort: node.port(0), HTTPPort: node.port(1), BookiePort: node.port(2),
		// The bookie is set as in a cluster, which syncs its journal before each receipt.
		Settings: []string{
			"journalSyncData=true", "journalWriteData=true", "journalMaxGroupWaitMSec=1", "journalFlushWhenQueueEmpty=true",
			"ledgerStorageClass=org.apache.bookkeeper.bookie.storage.ldb.DbLedgerStorage", "flushInterval=60000",
		},
		Options: []string{"-Xms2g", "-Xmx2g", "-XX:MaxDirectMemorySize=4g", "-XX:+UseG1GC"},
	}.Configure()
	if err != nil {
		return err
	}
	if err := node.start("java", args...); err != nil {
		return err
	}
	if err := p.awaitListening(ctx); err != nil {
		return err
	}
	p.pulsarAPI = pulsarAPI{namespace: "public/default", regions: []pulsarRegion{{brokerURL: "pulsar://" + node.address(0), adminURL: "http://" + node.address(1)}}}
	err = within(ctx, startTimeout, func() error {
		return call(ctx, http.MethodGet, p.first().adminURL+"/admin/v2/namespaces/"+p.namespace, nil)
	})
	if err != nil {
		return err
	}
	return p.connect()
}

func (p *pulsarServer) close() {
	p.disconnect()
	p.peerNodes.close()
}
