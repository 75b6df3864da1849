package disk

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	size = 1 << 30 // the image is sparse
	// leftFree is what Fill leaves.
	leftFree   = 2 << 20
	fillerName = "filler"

	unmountTimeout = 10 * time.Second
)

// Disk is a mounted file system.
type Disk struct {
	dir     string
	janitor *exec.Cmd
	tether  io.Closer
}

// New makes the folder dir, and mounts an empty file system there. Its image lies beside it.
func New(dir string) (_ *Disk, err error) {
	if os.Geteuid() != 0 {
		return nil, UnavailableError("it needs root, to mount a file system for each node")
	}
	mkfs, err := exec.LookPath("mkfs.ext4")
	if err != nil {
		return nil, UnavailableError("it needs mkfs.ext4, to make a file system for each node")
	}
	d := &Disk{dir: dir}
	if err := cmp.Or(os.MkdirAll(dir, 0o755), os.WriteFile(d.image(), nil, 0o600), os.Truncate(d.image(), size)); err != nil {
		return nil, err
	}
	if text, err := exec.Command(mkfs, "-q", "-F", "-b", "4096", "-m", "0", "-E", "lazy_journal_init=1", d.image()).CombinedOutput(); err != nil {
		return nil, fmt.Errorf("mkfs.ext4: %w: %s", err, text)
	}
	// Should this process be killed, the pipe closes and the shell unmounts.
	d.janitor = exec.Command("sh", "-c", `read -r _; umount -l "$0"`, dir)
	d.janitor.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	d.tether, err = d.janitor.StdinPipe()
	if err == nil {
		err = d.janitor.Start()
	}
	if err != nil {
		return nil, err
	}
	if err := d.mount(); err != nil {
		_ = d.Close() // nothing is mounted
		if errors.Is(err, os.ErrPermission) || errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ENODEV) {
			return nil, UnavailableError("it needs the right to mount ext4 on a loop device: " + err.Error())
		}
		return nil, err
	}
	return d, nil
}

func (d *Disk) image() string { return d.dir + ".img" }

func (d *Disk) mount() error {
	device, err := d.attach()
	if err != nil {
		return err
	}
	defer device.Close()
	return os.NewSyscallError("mount", unix.Mount(device.Name(), d.dir, "ext4", unix.MS_NOSUID|unix.MS_NODEV, "noinit_itable"))
}

// attach puts the image on a free loop device, which lets go of it once it is neither open nor mounted.
func (d *Disk) attach() (*os.File, error) {
	control, err := os.Open("/dev/loop-control")
	if err != nil {
		return nil, err
	}
	defer control.Close()
	image, err := os.OpenFile(d.image(), os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer image.Close()
	for attempt := 0; ; attempt++ {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return nil, os.NewSyscallError("find a loop device", err)
		}
		device, err := os.OpenFile(fmt.Sprint("/dev/loop", number), os.O_RDWR, 0)
		if err != nil {
			return nil, err
		}
		err = unix.IoctlLoopConfigure(int(device.Fd()), &unix.LoopConfig{Fd: uint32(image.Fd()), Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR}})
		if err == nil {
			return device, nil
		}
		device.Close()
		if !errors.Is(err, unix.EBUSY) || attempt == 10 { // busy: another program took it first
			return nil, os.NewSyscallError("set up "+device.Name(), err)
		}
	}
}

// unmount tries again while a child that is being forked holds one of the files.
func (d *Disk) unmount() error {
	for deadline := time.Now().Add(unmountTimeout); ; time.Sleep(20 * time.Millisecond) {
		if err := unix.Unmount(d.dir, 0); !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
			return os.NewSyscallError("unmount "+d.dir, err)
		}
	}
}

// Fill takes nearly all the free space, as another program might.
func (d *Disk) Fill() error {
	file, err := os.OpenFile(filepath.Join(d.dir, fillerName), os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	var fs unix.Statfs_t
	end, err := file.Seek(0, io.SeekEnd)
	if err := cmp.Or(err, unix.Statfs(d.dir, &fs)); err != nil {
		return err
	}
	if take := int64(fs.Bavail)*fs.Bsize - leftFree; take > 0 {
		return os.NewSyscallError("fallocate", unix.Fallocate(int(file.Fd()), 0, end, take))
	}
	return nil
}

// Free undoes Fill.
func (d *Disk) Free() error { return os.RemoveAll(filepath.Join(d.dir, fillerName)) }

// Close unmounts the file system and deletes it.
func (d *Disk) Close() error {
	err := d.unmount()
	d.tether.Close()
	_ = d.janitor.Wait() // it fails unless something was left to it
	return cmp.Or(err, os.Remove(d.image()))
}
