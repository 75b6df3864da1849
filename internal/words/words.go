// Package words writes figures as the server's sentences and the commands' both have them.
package words

import (
	"fmt"
	"time"
)

// Plural gives a count with its noun.
func Plural[N int | int64](count N, one, many string) string {
	if count == 1 {
		return "1 " + one
	}
	return fmt.Sprint(count, " ", many)
}

// Abridged keeps the first sentences, and counts the others in one of the format rest.
func Abridged(sentences []string, limit int, rest string) []string {
	if len(sentences) <= limit {
		return sentences
	}
	return append(sentences[:limit], fmt.Sprintf(rest, len(sentences)-limit))
}

// Age gives milliseconds as a duration, in whole seconds once it is long.
func Age(millis int64) string {
	age := time.Duration(millis) * time.Millisecond
	if age > 10*time.Second {
		age = age.Round(time.Second)
	}
	return age.String()
}
