package main

import (
	"bufio"
	"cmp"
	"context"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/jvm"
	"github.com/geminga-mq/geminga/testbed/internal/load"
)

var (
	//go:embed java_client.xml
	javaClientPOM []byte
	//go:embed JavaClient.java
	javaClientSource []byte

	javaClientJars = jvm.Jars{Name: "java-client", Version: jvm.PulsarJars.Version, POM: javaClientPOM}
)

// withJava has a JVM publish to a partitioned topic and consume it.
func (g *growing) withJava(ctx context.Context, count int) error {
	const topic = "java"
	source := filepath.Join(g.dir, "JavaClient.java")
	partitions, err := g.partition(ctx, topic, count)
	if err := cmp.Or(err, javaClientJars.Fetch(ctx, g.cache), os.WriteFile(source, javaClientSource, 0o644)); err != nil {
		return err
	}
	ctx, kill := context.WithCancel(ctx)
	defer kill()
	client := exec.CommandContext(ctx, "java", slices.Concat(jvm.Brief, jvm.NettyOptions, []string{
		"-cp", javaClientJars.ClassPath(g.cache), source, g.first().brokerURL, g.fullNames(topic)[0], load.Subscription,
	})...)
	client.Stderr = os.Stderr
	orders, inErr := client.StdinPipe()
	printed, outErr := client.StdoutPipe()
	if err := cmp.Or(inErr, outErr, client.Start()); err != nil {
		return err
	}
	defer func() {
		kill()
		_ = client.Wait() // it reports the kill
	}()
	answers := bufio.NewReader(printed)
	g.warmUp *= jvmWarmUp
	published, err := g.steady(ctx, func(d time.Duration) error {
		var moved int64
		_, err := fmt.Fprintln(orders, d.Milliseconds())
		if err == nil {
			_, err = fmt.Fscanln(answers, &moved)
		}
		if err != nil {
			return fmt.Errorf("the Java client has ended: %w", err)
		}
		g.meter.Receipted.Add(moved)
		g.meter.Received.Add(moved)
		return g.awaitConsumed(ctx, partitions...)
	})
	if err != nil {
		return err
	}
	return g.checkStored(ctx, partitions, published)
}
