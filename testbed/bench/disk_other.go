//go:build !linux

package main

import (
	"errors"
	"os"
)

func syncData(file *os.File) error { return file.Sync() }

func dropPages(*os.File) error { return errors.New("emptying the page cache needs Linux") }
