package config

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// Size is a number of bytes.
type Size int64

// Binary multiples of a byte.
const (
	KiB Size = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
)

// Duration is a time.Duration that is written with a unit.
type Duration time.Duration

var sizeUnits = map[string]Size{
	"": 1, "b": 1, "byte": 1, "bytes": 1,
	"kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12,
	"kib": KiB, "mib": MiB, "gib": GiB, "tib": TiB,
	"ki": KiB, "mi": MiB, "gi": GiB, "ti": TiB,
}

var durationUnits = map[string]time.Duration{
	"us": time.Microsecond, "µs": time.Microsecond,
	"ms": time.Millisecond, "millisecond": time.Millisecond, "milliseconds": time.Millisecond,
	"s": time.Second, "sec": time.Second, "secs": time.Second, "second": time.Second, "seconds": time.Second,
	"m": time.Minute, "min": time.Minute, "mins": time.Minute, "minute": time.Minute, "minutes": time.Minute,
	"h": time.Hour, "hr": time.Hour, "hour": time.Hour, "hours": time.Hour,
	"d": 24 * time.Hour, "day": 24 * time.Hour, "days": 24 * time.Hour,
	"w": 7 * 24 * time.Hour, "y": 365 * 24 * time.Hour,
}

// quantity matches a number and its unit. Zs takes in the no-break spaces that come with pasted text.
var quantity = regexp.MustCompile(`^[\s\p{Zs}]*(\d+(?:\.\d+)?|\.\d+)[\s\p{Zs}]*(\pL*)[\s\p{Zs}]*`)

// cutQuantity splits the first number and its unit, in lower case, off text.
func cutQuantity(text string) (number float64, unit, rest string, ok bool) {
	match := quantity.FindStringSubmatch(text)
	if match == nil {
		return 0, "", "", false
	}
	number, err := strconv.ParseFloat(match[1], 64)
	return number, strings.ToLower(match[2]), text[len(match[0]):], err == nil
}

// parseSize is ours because the libraries guess what "128M" means, and know no pasted no-break space.
func parseSize(text string) (Size, error) {
	number, unit, rest, ok := cutQuantity(text)
	multiple, known := sizeUnits[unit]
	if ok && rest == "" && len(unit) == 1 && strings.Contains("kmgt", unit) {
		// To Java "128M" is 128 MiB and to Kubernetes 128 MB, so either reading would surprise someone.
		return 0, fmt.Errorf("the unit is ambiguous: write %[1]siB or %[1]sB", strings.ToUpper(unit))
	}
	if !ok || !known || rest != "" {
		return 0, errors.New("write a size, such as 64MiB or 1.5GB")
	}
	bytes := number * float64(multiple)
	if bytes >= math.MaxInt64 {
		return 0, errors.New("that is too large")
	}
	return Size(math.Round(bytes)), nil
}

// String gives the size in the largest binary unit that divides it.
func (s Size) String() string {
	for i, unit := range []string{"TiB", "GiB", "MiB", "KiB"} {
		if multiple := TiB >> (10 * i); s != 0 && s%multiple == 0 {
			return fmt.Sprintf("%d%s", s/multiple, unit)
		}
	}
	return fmt.Sprintf("%dB", int64(s))
}

// parseDuration is ours because time.ParseDuration knows no days, and no space or word as in "30 seconds".
func parseDuration(text string) (Duration, error) {
	var total float64
	for rest := text; ; {
		number, unit, after, ok := cutQuantity(rest)
		multiple, known := durationUnits[unit]
		if !ok || (!known && (number != 0 || unit != "")) {
			return 0, errors.New("write a duration with its unit, such as 30s or 150ms")
		}
		total += number * float64(multiple)
		rest = after
		if rest == "" {
			break
		}
	}
	if total >= math.MaxInt64 {
		return 0, errors.New("that is too long")
	}
	return Duration(math.Round(total)), nil
}

func (d Duration) String() string { return time.Duration(d).String() }

// Set makes a Duration a flag's value, so that flags take the spellings that files do.
func (d *Duration) Set(text string) (err error) {
	*d, err = parseDuration(text)
	return err
}

// Type names the flag's value in help.
func (*Duration) Type() string { return "duration" }
