package binary

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
)

const (
	maxPattern = 1024
	// maxPatternSteps bounds what counted repeats expand to, and so the memory and time of a match.
	maxPatternSteps = 4096
)

// errUnmatchable is a pattern that may be sound in its client's language, which can then apply it itself.
var errUnmatchable = errcode.NotAllowed.Errorf("the broker matches only patterns in RE2 syntax, of up to %d bytes and with no large repeats", maxPattern)

// pattern matches whole names, without their scheme and partition number. The zero value matches all.
type pattern struct{ *regexp.Regexp }

func compilePattern(text string) (pattern, error) {
	if len(text) > maxPattern {
		return pattern{}, errUnmatchable
	}
	if scheme, rest, found := strings.Cut(text, "://"); found {
		text = rest
		if strings.HasPrefix(scheme, `\Q`) && !strings.Contains(scheme, `\E`) {
			text = `\Q` + rest
		}
	}
	parsed, err := syntax.Parse(text, syntax.Perl)
	if problem, ok := errors.AsType[*syntax.Error](err); ok && slices.Contains([]syntax.ErrorCode{
		syntax.ErrMissingParen, syntax.ErrUnexpectedParen, syntax.ErrMissingBracket, syntax.ErrMissingRepeatArgument, syntax.ErrTrailingBackslash,
	}, problem.Code) {
		return pattern{}, errcode.NotAllowed.Errorf("the topic pattern is not valid: %s", problem.Code)
	}
	if err != nil {
		return pattern{}, errUnmatchable
	}
	if program, err := syntax.Compile(parsed.Simplify()); err != nil || len(program.Inst) > maxPatternSteps {
		return pattern{}, errUnmatchable
	}
	whole, err := regexp.Compile(`^(?:` + parsed.String() + `)$`)
	if err != nil {
		return pattern{}, errUnmatchable
	}
	return pattern{whole}, nil
}

// pick returns the full names of the matching topics that are wanted, sorted, with their namespace as the client wrote it.
func (p pattern) pick(namespace string, topics []names.Topic, wanted func(names.Topic) bool) (picked []string) {
	for _, name := range topics {
		if !wanted(name) {
			continue
		}
		parent, _ := name.Partition()
		if _, subject, _ := strings.Cut(parent.Under(namespace), "://"); p.Regexp == nil || p.MatchString(subject) {
			picked = append(picked, name.Under(namespace))
		}
	}
	slices.Sort(picked)
	return picked
}

// hashOf returns what the Java client works out for the same sorted names.
func hashOf(sorted []string) string {
	sum := crc32.Checksum([]byte(strings.Join(sorted, ",")), crc32.MakeTable(crc32.Castagnoli))
	return hex.EncodeToString(binary.LittleEndian.AppendUint32(nil, sum))
}
