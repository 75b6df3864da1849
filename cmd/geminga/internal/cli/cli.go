// Package cli holds what all commands share: usage errors, arguments, prompts, and output that is safe on a terminal.
package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/mattn/go-isatty"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/geminga-mq/geminga/internal/bom"
	"github.com/geminga-mq/geminga/internal/config"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// ErrLogged ends a command that has told of its failure in its own log.
var ErrLogged = errors.New("see the log")

var ErrInterrupted = errors.New("interrupted")

// usageError is a fault in the command line itself.
type usageError struct{ error }

// Usage marks an error as a fault in the command line. It returns nil for nil.
func Usage(err error) error {
	if err == nil {
		return nil
	}
	return usageError{err}
}

func Usagef(format string, args ...any) error { return Usage(fmt.Errorf(format, args...)) }

func IsUsage(err error) bool { return errors.As(err, new(usageError)) }

// Group makes a command hold others, and show its help when it is given none of them.
func Group(cmd *cobra.Command, verbs ...*cobra.Command) *cobra.Command {
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	cmd.AddCommand(verbs...)
	return cmd
}

// RefuseUnknownCommand is the check of arguments for a command that only holds others.
func RefuseUnknownCommand(root *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	if near := root.SuggestionsFor(args[0]); len(near) > 0 {
		return Usagef("there is no command %q; the nearest is %q", args[0], near[0])
	}
	return Usagef("there is no command %q; see `geminga --help`", args[0])
}

// NoArguments is the check of arguments for a command that takes only flags.
func NoArguments(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return Usagef("%s takes only flags, not %q; see `%s --help`", cmd.Name(), args[0], cmd.CommandPath())
	}
	return nil
}

func TopicArgument(cmd *cobra.Command, args []string) (names.Topic, error) {
	if len(args) != 1 {
		return names.Topic{}, Usagef("%s takes one topic; see `%s --help`", cmd.Name(), cmd.CommandPath())
	}
	topic, err := names.ParseTopic(args[0])
	return topic, Usage(err)
}

// Duration makes a flag's value that takes the spellings that settings do.
func Duration(value *time.Duration, byDefault time.Duration) pflag.Value {
	*value = byDefault
	return (*config.Duration)(value)
}

func ParseRegions(flag, list string) ([]string, error) {
	regions := strings.Split(list, ",")
	for i := range regions {
		regions[i] = strings.TrimSpace(regions[i])
		if err := names.Check("region", regions[i]); err != nil {
			return nil, Usagef("%s: %w", flag, err)
		}
	}
	return regions, nil
}

func CountNonEmpty(texts ...string) int {
	return len(slices.DeleteFunc(texts, func(text string) bool { return text == "" }))
}

const maxSecretFile = 64 << 10

// ReadSecretFile leaves the path out of its errors: it may be the secret itself, given by mistake.
func ReadSecretFile(flag, path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", fmt.Errorf("cannot read the file that %s names: %w", flag, errors.Unwrap(err))
	}
	defer file.Close()
	return ReadSecret("the file that "+flag+" names", file)
}

// ReadSecret reads a token or a password, without its line end.
func ReadSecret(what string, from io.Reader) (string, error) {
	data, err := io.ReadAll(io.LimitReader(from, maxSecretFile))
	secret := strings.TrimRight(string(bom.Decode(data)), "\r\n")
	switch {
	case err != nil:
		return "", fmt.Errorf("cannot read %s: %w", what, err)
	case secret == "":
		return "", fmt.Errorf("%s is empty", what)
	}
	return secret, nil
}

// Await makes a call that takes no context end with one. A call that is abandoned ends with the program.
func Await[T any](ctx context.Context, call func() (T, error)) (T, error) {
	value, err := tasks.AwaitCallback(ctx, func(done func(T, error)) {
		go func() { done(call()) }()
	})
	if err != nil && errors.Is(err, ctx.Err()) {
		err = ErrInterrupted
	}
	return value, err
}

const confirmTimeout = time.Hour

// Confirm asks before something that cannot be undone, and fails unless the answer or the flag --yes says yes.
func Confirm(cmd *cobra.Command, question string) error {
	if yes, _ := cmd.Flags().GetBool("yes"); yes {
		return nil
	}
	fmt.Fprintf(cmd.OutOrStdout(), "\n%s [y/N] ", question)
	ctx, cancel := context.WithTimeout(cmd.Context(), confirmTimeout)
	defer cancel()
	line, _ := Await(ctx, func() (string, error) { return bufio.NewReader(cmd.InOrStdin()).ReadString('\n') })
	if !slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(line))) {
		fmt.Fprintln(cmd.OutOrStdout())
		return errors.New("nothing was changed; answer yes, or give --yes")
	}
	return nil
}

// IsTerminal reports whether a person is at the other end of a reader or a writer.
func IsTerminal(stream any) bool {
	file, isFile := stream.(*os.File)
	return isFile && isatty.IsTerminal(file.Fd())
}
