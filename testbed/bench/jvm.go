package main

import (
	"context"
	_ "embed"
	"fmt"
	"strings"

	"github.com/geminga-mq/geminga/testbed/internal/jvm"
)

//go:embed kafka.xml
var kafkaPOM []byte

var kafkaJars = jvm.Jars{Name: "kafka", Version: "4.4.0", POM: kafkaPOM}

// mavenInstaller fetches the jars, unless the cache has them.
func mavenInstaller(title string, jars jvm.Jars) func(context.Context, options) (string, string, error) {
	return func(ctx context.Context, o options) (classPath, build string, err error) {
		java, err := output(ctx, "java", "--version")
		if err != nil {
			return "", "", err
		}
		build = fmt.Sprintf("%s %s on %s", title, jars.Version, strings.Join(strings.Fields(java)[:2], " "))
		return jars.ClassPath(o.cache), build, jars.Fetch(ctx, o.cache)
	}
}
