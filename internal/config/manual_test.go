package config

import (
	"cmp"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/internal/manualtest"
)

func TestManualIsUpToDate(t *testing.T) {
	table := "| Key | Default | Meaning |\n|---|---|---|\n" + rows(t, reflect.ValueOf(Default()), "")
	if !t.Failed() {
		manualtest.Keep(t, "../../docs/configuration.md", "go generate ./internal/config", table)
	}
}

// rows describes the settings of a section, given its defaults.
func rows(t *testing.T, defaults reflect.Value, section string) string {
	var table strings.Builder
	comments := fieldComments(t, defaults.Type())
	for field, value := range defaults.Fields() {
		key, isSection := join(section, keyOf(field)), value.Kind() == reflect.Struct
		meaning, written, _ := strings.Cut(comments[field.Name], "\nDefault: ")
		keys := []string{key}
		switch {
		case meaning == "" && isSection:
			table.WriteString(rows(t, value, key))
			continue
		case meaning == "":
			t.Errorf("%s needs a comment above its field, %v.%s, that says what it means", key, defaults.Type(), field.Name)
		case isSection:
			keys = appendSettings(nil, field.Type, key)
		}
		fmt.Fprintf(&table, "| `%s` | %s | %s |\n", strings.Join(keys, "`, `"), cmp.Or(cell(written), spell(value)), cell(meaning))
	}
	return table.String()
}

func cell(text string) string {
	return strings.ReplaceAll(strings.Join(strings.Fields(text), " "), "|", `\|`)
}

var idleUnits = regexp.MustCompile(`^(\d+h)0m0s$|^(.*\dm)0s$`)

// spell writes a default as a file would have it.
func spell(value reflect.Value) string {
	if value.IsZero() && value.Kind() != reflect.Bool {
		return "none"
	}
	return "`" + idleUnits.ReplaceAllString(fmt.Sprint(value), "$1$2") + "`"
}

// fieldComments reads the comments above a struct's fields from the source of its package.
func fieldComments(t *testing.T, typ reflect.Type) map[string]string {
	_, folder, _ := strings.Cut(typ.PkgPath(), "/internal/")
	paths, _ := filepath.Glob(filepath.Join("..", folder, "*.go"))
	comments := map[string]string{}
	for _, path := range paths {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ParseComments|parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		for node := range ast.Preorder(file) {
			if spec, ok := node.(*ast.TypeSpec); ok && spec.Name.Name == typ.Name() {
				for _, field := range spec.Type.(*ast.StructType).Fields.List {
					for _, name := range field.Names {
						comments[name.Name] = field.Doc.Text()
					}
				}
			}
		}
	}
	return comments
}
