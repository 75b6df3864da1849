package main

import (
	"context"
	"fmt"
	"net/http"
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
	config, err := node.configure(
		"clusterName=standalone", "bindAddress=127.0.0.1", "advertisedAddress=127.0.0.1", "listeningInterface=lo", "allowLoopback=true",
		fmt.Sprint("brokerServicePort=", node.port(0)), fmt.Sprint("webServicePort=", node.port(1)),
		"managedLedgerDefaultEnsembleSize=1", "managedLedgerDefaultWriteQuorum=1", "managedLedgerDefaultAckQuorum=1",
		// The bookie is set as in a cluster, which syncs its journal before each receipt.
		"journalSyncData=true", "journalWriteData=true", "journalMaxGroupWaitMSec=1", "journalFlushWhenQueueEmpty=true",
		"ledgerStorageClass=org.apache.bookkeeper.bookie.storage.ldb.DbLedgerStorage", "flushInterval=60000",
		"diskUsageThreshold=0.99", "diskUsageWarnThreshold=0.99",
	)
	if err != nil {
		return err
	}
	args := []string{
		"-Xms2g", "-Xmx2g", "-XX:MaxDirectMemorySize=4g", "-XX:+UseG1GC", "-Djava.net.preferIPv4Stack=true", "-Djava.io.tmpdir=" + node.dir,
		"-Dio.netty.tryReflectionSetAccessible=true",
	}
	// Without these, Netty and BookKeeper fall back to slower ways.
	for _, pkg := range []string{"java.base/java.io", "java.base/java.nio", "java.base/java.util.zip", "java.base/jdk.internal.misc", "java.base/jdk.internal.platform", "java.base/sun.net", "java.management/sun.management"} {
		args = append(args, "--add-opens", pkg+"=ALL-UNNAMED")
	}
	args = append(args, "-cp", classPath, "org.apache.pulsar.PulsarStandaloneStarter", "--config", config,
		"--bookkeeper-port", fmt.Sprint(node.port(2)), "--no-functions-worker", "--no-stream-storage")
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
