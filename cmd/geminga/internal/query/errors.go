package query

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"modernc.org/sqlite"

	"github.com/geminga-mq/geminga/internal/bom"
)

const example = `SELECT * FROM "tenant/namespace/topic"`

var (
	errWrites = errors.New("sql only reads; write a SELECT, such as " + example)

	// token matches a comment, a quoted text or name, a word, or any other character.
	token = regexp.MustCompile(`(?s)--[^\n]*|/\*.*?(?:\*/|$)|(?:'[^']*')+|(?:"[^"]*")+|` + "(?:`[^`]*`)+" + `|\[[^\]]*\]|\w+|\S`)
	// wrapping matches what the driver puts around SQLite's own words.
	wrapping = regexp.MustCompile(`^SQL logic error: | \(\d+\)$`)
)

// singleSelect returns the text's one statement, and the names that are quoted in it. The driver would run a whole script.
func singleSelect(text string) (statement string, quoted []string, err error) {
	text = string(bom.Decode([]byte(text)))
	if strings.ContainsRune(text, 0) {
		return "", nil, errors.New("the query has a NUL byte; save it as UTF-8")
	}
	var first string
	for _, at := range token.FindAllStringIndex(text, -1) {
		switch word := text[at[0]:at[1]]; {
		case strings.HasPrefix(word, "--"), strings.HasPrefix(word, "/*"), word == ";" && (statement != "" || first == ""):
		case statement != "":
			return "", nil, errors.New("sql runs one statement; join them with WITH or UNION ALL, or run it once for each")
		case word == ";":
			statement = text[:at[0]]
		case first == "":
			first = word
		case len(word) > 2 && strings.ContainsAny(word[:1], "\"`["):
			quoted = append(quoted, word[1:len(word)-1])
		}
	}
	switch {
	case first == "":
		return "", nil, errors.New("the query is empty; write one such as " + example)
	case !slices.Contains([]string{"SELECT", "WITH", "VALUES", "EXPLAIN"}, strings.ToUpper(first)):
		return "", nil, fmt.Errorf("the query starts with %.40q, and %w", first, errWrites)
	case statement == "":
		statement = text
	}
	return statement, quoted, nil
}

// sqliteMessage returns SQLite's words, or "" if the error is not its own.
func sqliteMessage(err error) string {
	if e, ok := errors.AsType[*sqlite.Error](err); ok {
		return wrapping.ReplaceAllString(e.Error(), "")
	}
	return ""
}

// explain adds to SQLite's words what to do about them.
func (q *Query) explain(err error) error {
	words := sqliteMessage(err)
	has := func(parts ...string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(words, part) })
	}
	advice := "correct it in SQLite's dialect, as in " + example
	switch {
	case err != nil && strings.HasPrefix(err.Error(), "missing "): // the driver's word for a parameter
		return errors.New("the query has a parameter; write its value in its place")
	case words == "":
		return err
	case has("no such column") && len(q.tables) > 0:
		advice = "put text in single quotes, or use one of " + strings.Join(q.columnNames(), ", ")
	case has(`near "/"`, `near "-"`, `near ":"`, "no such table"):
		advice = "put a topic's name in double quotes, as in " + example
	case has("ambiguous column"):
		advice = "give each table an alias, and write that before the column"
	case has("malformed JSON"):
		advice = "keep to the rows that are JSON, with WHERE json_valid(value)"
	case has("not authorized", "authorization denied", "may not be modified"):
		return errWrites
	case has("disk is full", "disk I/O error", "unable to open"):
		return fmt.Errorf("the tables do not fit in a temporary file (%s); set $TMPDIR to a folder with more room", words)
	}
	return fmt.Errorf("the query is wrong (%.300s); %s", words, advice)
}

func (q *Query) columnNames() (names []string) {
	for _, table := range q.tables {
		for _, definition := range q.columns[table] {
			if name, _, _ := strings.Cut(definition, " "); !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
	}
	return names
}
