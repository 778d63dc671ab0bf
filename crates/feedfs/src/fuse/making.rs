//! Whether a thread looks a name up in order to make it. The kernel does not say, but `/proc` shows its system call.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

/// These look for a name before they make it, and wait for no other machine.
const COPIERS: [&str; 5] = ["cp", "tar", "unzip", "bsdtar", "cpio"];
const LONGEST_PATH: usize = 4096;

pub fn is_copier(thread: u32) -> bool {
    fs::read_to_string(format!("/proc/{thread}/comm")).is_ok_and(|name| COPIERS.contains(&name.trim_end()))
}

/// The address of the path, if the call makes that anew. An append or a lock would rather join a file that is there.
pub fn new_path(call: libc::c_long, arguments: &[u64; 6]) -> Option<u64> {
    let has = |flags: u64, wanted: libc::c_int| flags & wanted as u64 != 0;
    let is_anew = |flags| has(flags, libc::O_CREAT) && has(flags, libc::O_TRUNC | libc::O_EXCL);
    match call {
        libc::SYS_openat if is_anew(arguments[2]) => Some(arguments[1]),
        libc::SYS_mkdirat => Some(arguments[1]),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_open if is_anew(arguments[1]) => Some(arguments[0]),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_mkdir | libc::SYS_creat => Some(arguments[0]),
        _ => None,
    }
}

/// Whether the name is the path's last, and not a folder on the way. This may wait for the thread's process.
pub fn ends_with(thread: u32, address: u64, name: &str) -> bool {
    let mut bytes = [0; LONGEST_PATH];
    let read = File::open(format!("/proc/{thread}/mem")).and_then(|memory| memory.read_at(&mut bytes, address));
    let Ok(Ok(path)) = read.map(|length| std::ffi::CStr::from_bytes_until_nul(&bytes[..length])) else { return false };
    let mut names = path.to_bytes().split(|byte| *byte == b'/').filter(|own| !own.is_empty());
    names.next_back() == Some(name.as_bytes()) && names.all(|own| own != name.as_bytes())
}
