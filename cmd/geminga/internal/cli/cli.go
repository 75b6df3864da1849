// Package cli holds what all commands share: usage errors, arguments, prompts, and output that is safe on a terminal.
package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/internal/names"
)

// ErrLogged ends a command that has told of its failure in its own log.
var ErrLogged = errors.New("see the log")

var ErrInterrupted = errors.New("interrupted")

// usageError is a fault in the command line itself.
type usageError struct{ error }

// Usage marks an error as a fault in the command line.
func Usage(err error) error { return usageError{err} }

// Usagef is Usage with a format.
func Usagef(format string, args ...any) error { return Usage(fmt.Errorf(format, args...)) }

// IsUsage reports whether Usage has marked an error.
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

// TopicArgument returns the full name of the topic that is a command's only argument.
func TopicArgument(cmd *cobra.Command, args []string) (string, error) {
	if len(args) != 1 {
		return "", Usagef("%s takes one topic; see `%s --help`", cmd.Name(), cmd.CommandPath())
	}
	topic, err := names.ParseTopic(args[0])
	if err != nil {
		return "", usageError{err}
	}
	return topic.String(), nil
}

// ParseRegions reads the value of a flag that lists regions.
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

// CountNonEmpty says how many of some flags were given.
func CountNonEmpty(texts ...string) (given int) {
	for _, text := range texts {
		if text != "" {
			given++
		}
	}
	return given
}
