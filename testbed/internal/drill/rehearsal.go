package drill

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
	"github.com/geminga-mq/geminga/testbed/internal/plan"
	"github.com/geminga-mq/geminga/testbed/internal/review"
)

const (
	rehearsalRate  = 50
	cleanupTimeout = time.Minute
)

// Target is a deployment that is someone else's, and the move to rehearse on it.
type Target struct {
	URL, Namespace string
	From, To       string // may be empty
	Send           func(*http.Request) (*http.Response, error)
	Client         pulsar.ClientOptions // with credentials, and no URL
}

// Rehearse moves canary clients to another region and back. A failover moves all of a namespace's clients, so the
// canaries get a namespace of their own, in the same regions. The real one is only read, and put through a dry run.
func Rehearse(ctx context.Context, target Target, options Options) review.Result {
	tenant, _, _ := strings.Cut(target.Namespace, "/")
	e := &exercise{
		Options: options, plan: plan.Defaults("rehearsal"), random: mathrand.New(mathrand.NewPCG(options.Seed, 0)),
	}
	e.admin = admin{send: target.Send, patience: e.plan.Patience}
	e.plan.Rate, e.plan.Workloads = rehearsalRate, []string{plan.Cumulative}
	return e.conduct(ctx, func() (err error) {
		move, err := e.survey(ctx, target)
		if err != nil {
			return notRun{err}
		}
		e.namespace = &namespace{admin: e.admin, name: tenant + "/geminga-drill-" + strings.ToLower(rand.Text()[:8]), regions: e.plan.Regions}
		e.plan.About = fmt.Sprintf("Canary clients in %s move from %s to %s and back, in place of those of %s.", e.namespace.name, move.From, move.To, target.Namespace)
		e.result.Deployment = fmt.Sprintf("Regions: %s, at %s.", strings.Join(e.plan.Regions, ", "), target.URL)
		for _, line := range []string{"failover " + move.From + " " + move.To, "progress", "wait 3s", "failback " + move.From} {
			if err := e.plan.Add(line); err != nil {
				return notRun{err}
			}
		}
		ready := e.dryRun(ctx, target.Namespace, move)

		defer func() { err = errors.Join(err, e.deleteNamespace(ctx)) }()
		policies := map[string]any{"replication_clusters": e.plan.Regions}
		if err := e.admin.call(ctx, e.plan.Regions[0], http.MethodPut, e.namespace.policyPath(whole), policies, nil); err != nil {
			return fmt.Errorf("cannot create the namespace %s: %w", e.namespace.name, err)
		}
		err = e.run(ctx)
		e.result.Checks = append(e.result.Checks, ready)
		return err
	})
}

// survey finds the namespace's regions and their addresses, and chooses the move.
func (e *exercise) survey(ctx context.Context, target Target) (move judge.Move, err error) {
	var regions []string
	var links []struct {
		Name, State string
		Retired     bool
	}
	namespacePath := "/admin/v2/namespaces/" + target.Namespace
	if err := cmp.Or(
		e.admin.callNode(ctx, target.URL, http.MethodGet, namespacePath+"/replication", nil, &regions),
		e.admin.callNode(ctx, target.URL, http.MethodGet, namespacePath+"/remoteAcks", nil, &e.plan.RemoteAcks),
		e.admin.callNode(ctx, target.URL, http.MethodGet, "/geminga/v1/regions", nil, &links),
	); hasStatus(err, http.StatusForbidden) {
		return move, fmt.Errorf("a rehearsal needs a superuser: %w", err)
	} else if err != nil {
		return move, err
	}
	move = judge.Move{From: target.From, To: target.To}
	for _, link := range links {
		if link.Retired {
			regions = slices.DeleteFunc(regions, func(region string) bool { return region == link.Name })
		} else if link.State == "local" && link.Name != move.To && slices.Contains(regions, link.Name) {
			move.From = cmp.Or(move.From, link.Name)
		}
	}
	if len(regions) < 2 {
		return move, fmt.Errorf("%s is not replicated to a second region, so there is nowhere to fail over to", target.Namespace)
	}
	otherThan := func(region string) string {
		return regions[slices.IndexFunc(regions, func(other string) bool { return other != region })]
	}
	move.From = cmp.Or(move.From, otherThan(move.To))
	move.To = cmp.Or(move.To, otherThan(move.From))

	adminURLs, clientURLs := map[string][]string{}, map[string]string{}
	for _, region := range regions {
		var cluster struct{ ServiceURL, ServiceURLTLS, BrokerServiceURL, BrokerServiceURLTLS string }
		if err := e.admin.callNode(ctx, target.URL, http.MethodGet, "/admin/v2/clusters/"+region, nil, &cluster); err != nil {
			return move, err
		}
		// Credentials that came over TLS never go on without it.
		scheme, _, _ := strings.Cut(target.URL, "://")
		web, broker := cluster.ServiceURL, cluster.BrokerServiceURL
		if scheme == "https" {
			web, broker = cluster.ServiceURLTLS, cluster.BrokerServiceURLTLS
		}
		hosts, ok := strings.CutPrefix(strings.TrimSuffix(web, "/"), scheme+"://")
		if !ok {
			return move, fmt.Errorf("the cluster %s has no %s:// service URL", region, scheme)
		}
		for host := range strings.SplitSeq(hosts, ",") {
			adminURLs[region] = append(adminURLs[region], scheme+"://"+host)
		}
		clientURLs[region] = cmp.Or(broker, web)
	}
	e.plan.Regions = regions
	e.admin.addresses = func(region string) []string { return adminURLs[region] }
	e.client = func(region string) pulsar.ClientOptions {
		options := target.Client
		options.URL = clientURLs[region]
		return options
	}
	e.direct = e.client
	// Nothing is made that could not be deleted again.
	for _, region := range regions {
		if err := e.admin.call(ctx, region, http.MethodGet, namespacePath, nil, nil); err != nil {
			return move, fmt.Errorf("%s does not answer: %w", region, err)
		}
	}
	return move, nil
}

func (e *exercise) dryRun(ctx context.Context, namespace string, move judge.Move) judge.Check {
	check := judge.Check{Name: fmt.Sprintf("%s itself passes the checks for a move from %s to %s", namespace, move.From, move.To), Holds: true}
	var step failoverStep
	request := map[string]any{"from": move.From, "to": move.To, "dryRun": true}
	if err := e.admin.call(ctx, move.To, http.MethodPost, failoverPath(namespace), request, &step); err != nil {
		check.Failf("%v", err)
	} else if step.Stage == "refused" {
		check.Failf("%s", cmp.Or(strings.Join(step.problems(), "; "), step.Detail))
	}
	return check
}

// deleteNamespace runs after an interrupt, too. It asks each region, since one keeps what another had not seen.
func (e *exercise) deleteNamespace(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
	defer cancel()
	for _, region := range e.plan.Regions {
		if refused := e.admin.call(ctx, region, http.MethodDelete, e.namespace.policyPath(whole)+"?force=true", nil, nil); refused != nil && !hasStatus(refused, http.StatusNotFound) {
			err = errors.Join(err, fmt.Errorf("the namespace %s may be left in %s; delete it with --force: %w", e.namespace.name, region, refused))
		}
	}
	if err != nil {
		fmt.Fprintln(e.Steps, err) // an interrupted drill has no other reason
	}
	return err
}
