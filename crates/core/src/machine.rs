//! How much the machine lets this process have.

use std::fs::read_to_string;
use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// How many files this process may have open, once the limit has been raised as far as it goes.
pub fn descriptors() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The machine's RAM, or the tightest limit of this process's control groups.
pub fn memory() -> u64 {
    let system = rustix::system::sysinfo();
    let mut least = system.totalram.saturating_mul(system.mem_unit.into());
    for line in read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
        let (root, group, file) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", group, "memory.max"),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes"),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let limit = read_to_string(Path::new(root).join(group).join(file)).unwrap_or_default();
            least = least.min(limit.trim().parse().unwrap_or(u64::MAX));
        }
    }
    least
}

/// Whether a folder, which need not exist yet, is on tmpfs.
pub fn is_in_ram(folder: &Path) -> bool {
    const TMPFS: i64 = 0x0102_1994;
    let folder = std::path::absolute(folder).unwrap_or_default();
    folder.ancestors().find_map(|path| rustix::fs::statfs(path).ok()).is_some_and(|disk| disk.f_type == TMPFS)
}

/// Changes when the machine restarts, which is when files that were never synced can lose bytes.
pub fn boot_id() -> Option<String> {
    read_to_string("/proc/sys/kernel/random/boot_id").ok().map(|id| id.trim().into())
}
