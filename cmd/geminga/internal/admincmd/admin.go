// Package admincmd is `geminga admin`, which has the nouns, verbs and flags of pulsar-admin.
//
// A verb is an adminVerb: a route, and the adminOption values that map its flags into the request. To add one, add
// a row to its noun's list, which addNouns names.
package admincmd

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
)

// adminVerb is one subcommand of `geminga admin`, and the request that it makes.
type adminVerb struct {
	use     string // the verb and its arguments, as in "create TENANT"
	short   string
	route   string // as in "PUT admin/v2/tenants/{TENANT}"
	options []adminOption
	// prepare completes a request that takes more than the flags say.
	prepare func(*adminRequest) error
	// perform, if set, sends the request and prints the outcome.
	perform func(*adminRequest, io.Writer) error
}

type adminRequest struct {
	ctx    context.Context
	server *nodeclient.Client
	method string
	path   string // escaped
	query  url.Values
	body   any
}

func Command() *cobra.Command {
	admin := adminGroup("admin", "Manage regions, tenants, namespaces, topics and their policies")
	admin.Long = `Manage regions, tenants, namespaces, topics and their policies, with the nouns, verbs and flags of pulsar-admin.
A list of names is printed one a line, and anything else as JSON. A policy that is not set prints null.`
	admin.Example = `  geminga admin tenants create acme --allowed-clusters us-west,eu-central
  geminga admin namespaces create acme/shop --clusters us-west,eu-central
  geminga admin namespaces set-retention acme/shop --time 7d --size 10G
  geminga admin topicPolicies set-message-ttl acme/shop/orders --ttl 1h --global
  geminga admin topics stats acme/shop/orders --admin-url http://localhost:8081`
	// The flags are those of the other commands, but --url belongs to `clusters create`.
	var common cobra.Command
	s := nodeclient.NewAdmin(&common)
	address := common.Flags().Lookup("url")
	address.Name = "admin-url"
	address.Usage = "a node's http:// `address` (default $GEMINGA_URL, or " + nodeclient.DefaultURL + ")"
	admin.PersistentFlags().AddFlagSet(common.Flags())

	addNouns(admin, s)
	admin.AddCommand(verb("conflicts", "List the changes that were overridden, or cannot be carried out", "GET geminga/v1/conflicts").command(s, ""))
	return admin
}

func adminGroup(name, short string) *cobra.Command {
	return cli.Group(&cobra.Command{
		Use: name, Short: short, SuggestionsMinimumDistance: 2,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 && len(cmd.SuggestionsFor(args[0])) == 0 {
				return cli.Usagef("there is no command %q; see `%s --help`", args[0], cmd.CommandPath())
			}
			return cli.RefuseUnknownCommand(cmd, args)
		},
	})
}

// adminArguments gives an example of each kind of argument.
var adminArguments = map[string]string{
	"CLUSTER": "us-west", "TENANT": "acme", "NAMESPACE": "acme/shop", "TOPIC": "acme/shop/orders", "POLICY": "acme-only", "GROUP": "gold",
}

func (v adminVerb) command(s *nodeclient.Client, noun string) *cobra.Command {
	words := strings.Fields(v.use)
	kinds, example := words[1:], []string{"geminga admin", noun, words[0]}
	for _, kind := range kinds {
		example = append(example, adminArguments[kind])
	}
	cmd := &cobra.Command{Use: v.use, Short: v.short}
	for _, o := range v.options {
		example = append(example, o.register(cmd))
	}
	cmd.Example = "  " + strings.Join(strings.Fields(strings.Join(example, " ")), " ")
	if cmd.Flags().Lookup("url") == nil {
		cmd.Flags().StringVar(&s.URL, "url", "", "the same as --admin-url")
	}
	for _, flag := range []string{"clusters", "allowed-clusters"} {
		// This fails for the many verbs that have no such flag.
		_ = cmd.RegisterFlagCompletionFunc(flag, func(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
			return completeRegions(cmd.Context(), s, typed)
		})
	}
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if len(args) >= len(kinds) {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return complete(cmd.Context(), s, kinds[len(args)], typed)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) != len(kinds) {
			return cli.Usagef("%s takes %s, as in `%s`", words[0], cmp.Or(strings.Join(kinds, " and "), "no arguments"), strings.TrimSpace(cmd.Example))
		}
		return v.run(cmd, s, kinds, args)
	}
	return cmd
}

// unfilled matches the parts of a route that no flag has given.
var unfilled = regexp.MustCompile(`/\{\w+\}`)

func (v adminVerb) run(cmd *cobra.Command, s *nodeclient.Client, kinds, args []string) error {
	r := &adminRequest{ctx: cmd.Context(), server: s, query: url.Values{}}
	r.method, r.path, _ = strings.Cut(v.route, " ")
	for i, kind := range kinds {
		part, err := nodeclient.PathOf(kind, args[i])
		if err != nil {
			return err
		}
		r.path = strings.Replace(r.path, "{"+kind+"}", part, 1)
	}
	for _, o := range v.options {
		if err := o.apply(cmd, r); err != nil {
			return err
		}
	}
	if err := s.Probe(r.ctx); err != nil {
		return err
	}
	if v.prepare != nil {
		if err := v.prepare(r); err != nil {
			return err
		}
	}
	r.path = unfilled.ReplaceAllString(r.path, "")
	if v.perform != nil {
		return v.perform(r, cmd.OutOrStdout())
	}
	response, err := r.send()
	if err != nil {
		return err
	}
	printWarning(cmd.ErrOrStderr(), response.Header)
	if response.Status == http.StatusNoContent && r.method == http.MethodGet {
		response.Body = []byte("null")
	}
	return printResponse(cmd.OutOrStdout(), response.Body)
}

func (r *adminRequest) send() (nodeclient.Response, error) {
	// Through a pointer, so that a verb with no body sends null.
	return r.server.Do(r.ctx, r.method, r.path+"?"+r.query.Encode(), &r.body)
}

// object returns the body, as an object to add to.
func (r *adminRequest) object() map[string]any {
	if r.body == nil {
		r.body = map[string]any{}
	}
	return r.body.(map[string]any)
}

// printWarning passes on what the node says had no effect, since the call has succeeded all the same.
func printWarning(to io.Writer, header http.Header) {
	if text, err := strconv.Unquote(strings.TrimPrefix(header.Get("Warning"), "299 - ")); err == nil {
		fmt.Fprintln(to, "geminga:", cli.Printable(text))
	}
}

func printResponse(to io.Writer, answer []byte) error {
	var out bytes.Buffer
	var lines []string
	answer = bytes.TrimSpace(answer)
	if json.Unmarshal(answer, &lines) == nil && lines != nil {
		out.WriteString(strings.Join(lines, "\n"))
	} else if json.Indent(&out, answer, "", "  ") != nil {
		out.Write(answer)
	}
	if out.Len() > 0 {
		out.WriteByte('\n')
	}
	_, err := out.WriteTo(to)
	return err
}

// completeRegions completes the last region of a list, and offers none twice.
func completeRegions(ctx context.Context, s *nodeclient.Client, typed string) (offers []string, _ cobra.ShellCompDirective) {
	before := typed[:strings.LastIndex(typed, ",")+1]
	regions, directive := complete(ctx, s, "CLUSTER", typed[len(before):])
	for _, region := range regions {
		if !slices.Contains(strings.Split(before, ","), region) {
			offers = append(offers, before+region)
		}
	}
	return offers, directive
}

// complete offers names from the server, one part of a name at a time.
func complete(ctx context.Context, s *nodeclient.Client, kind, typed string) ([]string, cobra.ShellCompDirective) {
	const scheme = "persistent://"
	ctx, cancel := context.WithTimeout(ctx, nodeclient.ProbeTimeout)
	defer cancel()
	name, full := strings.CutPrefix(typed, scheme)
	parts := strings.Split(name, "/")
	depth := slices.Index([]string{"TENANT", "NAMESPACE", "TOPIC"}, kind) + 1
	var paths []string
	switch {
	case kind == "CLUSTER":
		paths = []string{"clusters"}
	case len(parts) > depth:
	case len(parts) == 1:
		paths = []string{"tenants"}
	case len(parts) == 2:
		paths = []string{"namespaces/" + url.PathEscape(parts[0])}
	default:
		topics := "persistent/" + url.PathEscape(parts[0]) + "/" + url.PathEscape(parts[1])
		paths = []string{topics, topics + "/partitioned"}
	}
	directive, suffix := cobra.ShellCompDirectiveNoFileComp, ""
	if len(parts) < depth {
		directive, suffix = directive|cobra.ShellCompDirectiveNoSpace, "/"
	}
	var offers []string
	for _, path := range paths {
		var found []string
		_ = s.Get(ctx, "admin/v2/"+path, &found) // then there is nothing to offer
		for _, offer := range found {
			offer = strings.TrimPrefix(offer, scheme) + suffix
			if full {
				offer = scheme + offer
			}
			if strings.HasPrefix(offer, typed) {
				offers = append(offers, offer)
			}
		}
	}
	return offers, directive
}

func verb(use, short, route string, options ...adminOption) adminVerb {
	return adminVerb{use: use, short: short, route: route, options: options}
}

func (v adminVerb) withPrepare(prepare func(*adminRequest) error) adminVerb {
	v.prepare = prepare
	return v
}

func (v adminVerb) withPerform(perform func(*adminRequest, io.Writer) error) adminVerb {
	v.perform = perform
	return v
}
