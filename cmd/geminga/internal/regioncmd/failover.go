package regioncmd

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const failoverInterval = 250 * time.Millisecond

func Failover() *cobra.Command {
	var request adminapi.MoveRequest
	cmd := &cobra.Command{
		Use:   "failover TENANT/NAMESPACE --from REGION --to REGION",
		Short: "Move a namespace's clients to another region",
		Long: `Check that a region can take a namespace's clients, move them there while they run, and return once
they can be served. A node of any region may be asked. The brokers end the move even if the command is interrupted.`,
		Example: `  geminga failover shop/orders --from us-west --to eu-central --dry-run
  geminga failover shop/orders --from us-west --to eu-central
  geminga failover shop/orders --from us-west --to eu-central --undo
  geminga failover shop/orders --from us-west --to eu-central --force --url http://eu-central:8080`,
	}
	s := nodeclient.NewAdmin(cmd)
	flags := cmd.Flags()
	flags.StringVar(&request.From, "from", "", "the `region` that the clients leave")
	flags.StringVar(&request.To, "to", "", "the `region` that takes them")
	flags.BoolVar(&request.DryRun, "dry-run", false, "only check, and change nothing")
	flags.BoolVar(&request.Undo, "undo", false, "bring the clients back to --from")
	flags.BoolVar(&request.Force, "force", false, "move them without their region, which is lost")
	flags.BoolVar(&request.SkipChecks, "skip-checks", false, "move them even if a check fails")
	asJSON := flags.Bool("json", false, "print each step as a line of JSON")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) != 1 || !request.Undo && (request.From == "" || request.To == "") {
			return cli.Usagef("failover takes one namespace, --from and --to; see `geminga failover --help`")
		}
		namespace, err := names.ParseNamespace(args[0])
		if err != nil {
			return cli.Usage(err)
		}
		if err := s.Probe(cmd.Context()); err != nil {
			return err
		}
		return failOver(cmd.Context(), s, namespace, request, *asJSON, cmd.OutOrStdout())
	}
	return cmd
}

// failOver asks for one step after another, and prints what is new in each.
func failOver(ctx context.Context, s *nodeclient.Client, namespace names.Namespace, request adminapi.MoveRequest, asJSON bool, out io.Writer) error {
	again := "a move that has begun goes on by itself; run the command again to follow it, or with --undo to call it off"
	if request.Undo {
		again = "an undo that has begun goes on by itself; run the command again to follow it, or with --from, --to and no --undo to call it off"
	}
	for shown := (adminapi.MoveProgress{}); ; {
		var step adminapi.MoveProgress
		var raw json.RawMessage
		err := s.Call(ctx, http.MethodPost, "geminga/v1/failover/"+namespace.String(), request, &raw, &step)
		switch {
		case ctx.Err() != nil:
			return fmt.Errorf("interrupted; %s", again)
		// A step that got no answer may have closed the clients, even the first.
		case err != nil && shown.Stage != "", errors.Is(err, nodeclient.ErrUnanswered) && !request.DryRun:
			return fmt.Errorf("%w; %s", err, again)
		case err != nil:
			return err
		case asJSON:
			fmt.Fprintf(out, "%s\n", raw)
		default:
			printStep(out, step, shown)
		}
		shown = step
		switch step.Stage {
		case adminapi.Refused:
			return errors.New(step.Detail)
		case adminapi.Ready, adminapi.Done:
			return nil
		}
		// Asking as before would begin the move anew, if it had been called off meanwhile.
		if step.Unfinished {
			request = adminapi.MoveRequest{From: step.From, To: step.To, Follow: true}
		}
		tasks.Sleep(ctx, failoverInterval) // an interrupt fails the next call
	}
}

// printStep prints what is new since the step before.
func printStep(out io.Writer, p, before adminapi.MoveProgress) {
	if before.Stage == "" || p.Stage == adminapi.Refused {
		table := cli.NewColumns(out)
		for _, check := range p.Checks {
			fmt.Fprintf(table, "%s\t%s\t%s\n", check.Result, check.Name, check.Detail)
		}
		table.Flush()
	}
	switch {
	case p.Stage == adminapi.Ready, p.Stage == adminapi.Done:
		fmt.Fprintln(out, p.Detail)
	case p.Stage != adminapi.Refused && p.Detail != before.Detail:
		fmt.Fprintf(out, "%s: %s\n", p.Stage, p.Detail)
	}
}
