package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/internal/names"
)

const maxAdminResponseBytes = 256 << 20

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

// adminRequest is a request in the making.
type adminRequest struct {
	ctx    context.Context
	server *nodeClient
	method string
	path   string // escaped
	query  url.Values
	body   any

	responseHeader http.Header
}

func adminCommand() *cobra.Command {
	s := new(nodeClient)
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
	s.register(&common)
	address := common.Flags().Lookup("url")
	address.Name = "admin-url"
	address.Usage = "a node's http:// `address` (default $GEMINGA_URL, or " + defaultURL + ")"
	admin.PersistentFlags().AddFlagSet(common.Flags())

	for _, noun := range adminNouns() {
		group := adminGroup(noun.name, noun.short)
		for _, verb := range noun.verbs {
			group.AddCommand(verb.command(s, noun.name))
		}
		admin.AddCommand(group)
	}
	admin.AddCommand(adminVerb{use: "conflicts", short: "List the changes that were overridden, or cannot be carried out", route: "GET geminga/v1/conflicts"}.command(s, ""))
	return admin
}

func adminGroup(name, short string) *cobra.Command {
	return &cobra.Command{
		Use: name, Short: short, SuggestionsMinimumDistance: 2,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 && len(cmd.SuggestionsFor(args[0])) == 0 {
				return usagef("there is no command %q; see `%s --help`", args[0], cmd.CommandPath())
			}
			return refuseUnknownCommand(cmd, args)
		},
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
}

// adminArguments gives an example of each kind of argument.
var adminArguments = map[string]string{
	"CLUSTER": "us-west", "TENANT": "acme", "NAMESPACE": "acme/shop", "TOPIC": "acme/shop/orders", "POLICY": "acme-only",
}

func (v adminVerb) command(s *nodeClient, noun string) *cobra.Command {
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
		cmd.Flags().StringVar(&s.url, "url", "", "the same as --admin-url")
	}
	for _, flag := range []string{"clusters", "allowed-clusters"} {
		_ = cmd.RegisterFlagCompletionFunc(flag, s.completeRegions) // most verbs have no such flag
	}
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if len(args) >= len(kinds) {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return s.complete(cmd.Context(), kinds[len(args)], typed)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) != len(kinds) {
			return usagef("%s takes %s, as in `%s`", words[0], cmp.Or(strings.Join(kinds, " and "), "no arguments"), strings.TrimSpace(cmd.Example))
		}
		return v.run(cmd, s, kinds, args)
	}
	return cmd
}

func (v adminVerb) run(cmd *cobra.Command, s *nodeClient, kinds, args []string) error {
	r := &adminRequest{ctx: cmd.Context(), server: s, query: url.Values{}}
	r.method, r.path, _ = strings.Cut(v.route, " ")
	for i, kind := range kinds {
		part, err := pathOf(kind, args[i])
		if err != nil {
			return usageError{err}
		}
		r.path = strings.Replace(r.path, "{"+kind+"}", part, 1)
	}
	for _, o := range v.options {
		if err := o.apply(cmd, r); err != nil {
			return err
		}
	}
	if err := s.probeAdmin(r.ctx); err != nil {
		return err
	}
	if v.prepare != nil {
		if err := v.prepare(r); err != nil {
			return err
		}
	}
	if v.perform != nil {
		return v.perform(r, cmd.OutOrStdout())
	}
	status, answer, err := r.send()
	if err != nil {
		return err
	}
	if status == http.StatusNoContent && r.method == http.MethodGet {
		answer = []byte("null")
	}
	return printResponse(cmd.OutOrStdout(), answer)
}

// pathOf checks an argument, and returns it as part of a path.
func pathOf(kind, argument string) (string, error) {
	switch kind {
	case "TOPIC":
		topic, err := names.ParseTopic(argument)
		domain, _, _ := strings.Cut(topic.String(), ":")
		return domain + "/" + topic.Namespace.Path() + "/" + names.Escape(topic.Local), err
	case "NAMESPACE":
		namespace, err := names.ParseNamespace(argument)
		return namespace.Path(), err
	}
	return argument, names.Check(strings.ToLower(kind), argument)
}

// send returns a refusal as an error, in the server's words.
func (r *adminRequest) send() (status int, answer []byte, err error) {
	address, err := r.server.address()
	if err != nil {
		return 0, nil, err
	}
	body, err := json.Marshal(r.body)
	if err != nil {
		return 0, nil, err
	}
	ctx, cancel := context.WithTimeout(r.ctx, time.Duration(r.server.timeout))
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, r.method, address.String()+"/"+r.path+"?"+r.query.Encode(), bytes.NewReader(body))
	if err != nil {
		return 0, nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	status, r.responseHeader, answer, err = r.server.do(request, maxAdminResponseBytes)
	switch {
	case err != nil:
		err = unansweredError(address, err)
	case status >= http.StatusMultipleChoices:
		err = refusalOf(status, answer)
	}
	return status, answer, err
}

// get reads another route of the same server.
func (r *adminRequest) get(path string, into any) error {
	_, answer, err := (&adminRequest{ctx: r.ctx, server: r.server, method: http.MethodGet, path: path}).send()
	if err != nil {
		return err
	}
	return json.Unmarshal(answer, into)
}

// object returns the body, as an object to add to.
func (r *adminRequest) object() map[string]any {
	if r.body == nil {
		r.body = map[string]any{}
	}
	return r.body.(map[string]any)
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
func (s *nodeClient) completeRegions(cmd *cobra.Command, _ []string, typed string) (offers []string, _ cobra.ShellCompDirective) {
	before := typed[:strings.LastIndex(typed, ",")+1]
	regions, directive := s.complete(cmd.Context(), "CLUSTER", typed[len(before):])
	for _, region := range regions {
		if !slices.Contains(strings.Split(before, ","), region) {
			offers = append(offers, before+region)
		}
	}
	return offers, directive
}

// complete offers names from the server, one part of a name at a time.
func (s *nodeClient) complete(ctx context.Context, kind, typed string) ([]string, cobra.ShellCompDirective) {
	const scheme = "persistent://"
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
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
		_ = (&adminRequest{ctx: ctx, server: s}).get("admin/v2/"+path, &found) // then there is nothing to offer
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
