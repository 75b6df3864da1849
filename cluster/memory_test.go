package cluster

import (
	"testing"
	"testing/fstest"
)

func machine(files map[string]string) fstest.MapFS {
	root := fstest.MapFS{"proc/meminfo": {Data: []byte("MemTotal: 1000 kB\nMemAvailable: 125 kB\n")}}
	for name, text := range files {
		root[name] = &fstest.MapFile{Data: []byte(text)}
	}
	return root
}

func TestMemoryIsAShareOfTheContainersLimit(t *testing.T) {
	for name, c := range map[string]struct {
		files map[string]string
		want  float64
	}{
		"no control group": {nil, 0.875},
		"no limit":         {map[string]string{"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n", "sys/fs/cgroup/memory.current": "5\n"}, 0.875},
		"a pod at its limit": {map[string]string{
			"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "1000\n", "sys/fs/cgroup/memory.current": "1000\n",
		}, 1},
		"a pod whose page cache is full, on a busy host": {map[string]string{
			"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "1000\n", "sys/fs/cgroup/memory.current": "1000\n",
			"sys/fs/cgroup/memory.stat": "anon 250\nactive_file 500\ninactive_file 250\n",
		}, 0.25},
		"a service in a slice that has the limit": {map[string]string{
			"proc/self/cgroup": "0::/a.slice/b.service\n", "sys/fs/cgroup/a.slice/b.service/memory.max": "max\n",
			"sys/fs/cgroup/a.slice/memory.max": "1000\n", "sys/fs/cgroup/a.slice/memory.current": "500\n",
		}, 0.5},
		"version 1, whose mount is the container's group": {map[string]string{
			"proc/self/cgroup": "5:cpu:/docker/c\n4:memory:/docker/c\n0::/\n", "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
			"sys/fs/cgroup/memory/memory.usage_in_bytes": "750\n", "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 250\n",
		}, 0.5},
		"version 1 with no limit": {map[string]string{
			"proc/self/cgroup": "4:memory:/\n", "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
		}, 0.875},
	} {
		if got := memoryShare(machine(c.files)); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func FuzzMemoryShare(f *testing.F) {
	f.Add("0::/../a\n", "1000\n", "active_file 2000\n")
	f.Fuzz(func(t *testing.T, groups, figure, stat string) {
		share := memoryShare(machine(map[string]string{
			"proc/self/cgroup": groups, "sys/fs/cgroup/memory.max": figure, "sys/fs/cgroup/memory.current": figure, "sys/fs/cgroup/memory.stat": stat,
		}))
		if !(share >= 0 && share <= 1) {
			t.Fatalf("the share is %v", share)
		}
	})
}
