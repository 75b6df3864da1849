package securitycmd

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

const (
	privateFileMode fs.FileMode = 0o600
	publicFileMode  fs.FileMode = 0o644
)

type newFile struct {
	path string
	data []byte
	mode fs.FileMode
}

// createFiles writes all the files or none, and replaces nothing. It makes the folders that they need.
func createFiles(files ...newFile) error {
	for _, f := range files {
		if _, err := os.Lstat(f.path); err == nil {
			return fmt.Errorf("%s exists already, and is not overwritten", f.path)
		}
	}
	for i, f := range files {
		if err := f.create(); err != nil {
			for _, made := range files[:i] {
				_ = os.Remove(made.path)
			}
			return err
		}
	}
	return nil
}

func (f newFile) create() error {
	if err := os.MkdirAll(filepath.Dir(f.path), 0o700); err != nil {
		return err
	}
	file, err := os.OpenFile(f.path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, f.mode)
	if err != nil {
		return err
	}
	_, err = file.Write(f.data)
	if err = cmp.Or(err, file.Sync(), file.Close()); err != nil {
		return errors.Join(err, os.Remove(f.path))
	}
	return nil
}

// replaceFiles writes every file in full before it puts any in the place of its former self.
func replaceFiles(files ...newFile) error {
	drafts := make([]newFile, len(files))
	for i, f := range files {
		drafts[i] = newFile{f.path + ".new", f.data, f.mode}
	}
	if err := createFiles(drafts...); err != nil {
		return err
	}
	for i, f := range files {
		if err := os.Rename(drafts[i].path, f.path); err != nil {
			return err
		}
	}
	return nil
}
