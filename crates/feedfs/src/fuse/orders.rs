//! Takes a reading order through `ioctl`s on an open folder. That reaches the daemon from wherever the mount is seen,
//! as in a container, and on a read-only mount too. `docs/python.md` has the format.

use std::collections::HashMap;

use feedfs_core::Error;
use feedfs_core::fs::{Expected, Ino};
use fuser::{Errno, FileHandle, ReplyIoctl};
use parking_lot::Mutex;

use super::adapter::Adapter;
use super::request::errno;

/// The low half of a command. The high half has its direction and length.
const PART: u16 = 0xFED0;
const END: u16 = 0xFED1;
const END_OF_RANGES: u16 = 0xFED2;
/// The result of each, by which a program knows that it has reached feedfs.
const HEARD: i32 = 0xFEED;
/// For all the orders that are arriving, since any user of the mount may send one.
const MOST_BYTES: usize = 1 << 30;

/// What has arrived so far, by the folder's handle.
#[derive(Default)]
pub struct Orders(Mutex<HashMap<FileHandle, Vec<u8>>>);

impl Orders {
    pub fn take(&self, handle: FileHandle) -> Vec<u8> {
        self.0.lock().remove(&handle).unwrap_or_default()
    }

    fn add(&self, handle: FileHandle, part: &[u8]) -> bool {
        let mut orders = self.0.lock();
        if orders.values().map(Vec::len).sum::<usize>() + part.len() > MOST_BYTES {
            orders.remove(&handle);
            return false;
        }
        orders.entry(handle).or_default().extend(part);
        true
    }
}

/// What is not UTF-8 names no file.
fn paths(order: &[u8]) -> Vec<Expected> {
    let names = order.split(|byte| *byte == 0).filter_map(|path| std::str::from_utf8(path).ok());
    names.filter(|path| !path.is_empty()).map(|path| path.to_owned().into()).collect()
}

fn ranges(order: &[u8]) -> Option<Vec<Expected>> {
    let number = |digits: &[u8]| std::str::from_utf8(digits).ok()?.parse::<u64>().ok();
    let mut fields = order.split(|byte| *byte == 0);
    let mut steps = Vec::new();
    while let Some(path) = fields.next() {
        let offset = number(fields.next()?)?;
        let range = offset..offset.saturating_add(number(fields.next()?)?);
        steps.extend(std::str::from_utf8(path).map(|path| Expected { path: path.into(), range: Some(range) }));
    }
    Some(steps)
}

impl Adapter {
    pub(super) fn answer_folder_ioctl(
        &self,
        folder: Ino,
        handle: FileHandle,
        command: u32,
        input: &[u8],
        reply: ReplyIoctl,
    ) {
        match command as u16 {
            PART if self.orders.add(handle, input) => reply.ioctl(HEARD, &[]),
            PART => reply.error(Errno::E2BIG),
            command @ (END | END_OF_RANGES) => {
                let fs = self.fs.clone();
                let bytes = self.orders.take(handle);
                self.runtime.spawn(async move {
                    let order = if command == END { Some(paths(&bytes)) } else { ranges(&bytes) };
                    let Some(order) = order else { return reply.error(Errno::EINVAL) };
                    if order.is_empty() {
                        return reply.ioctl(HEARD, &[]);
                    }
                    // The caller is not told which paths exist, since it may have no right to know.
                    match fs.announce(folder, order).await {
                        Ok(_) => reply.ioctl(HEARD, &[]),
                        Err(Error::Local(_)) => reply.error(Errno::E2BIG),
                        Err(error) => reply.error(errno(&error)),
                    }
                });
            }
            _ => reply.error(Errno::ENOTTY),
        }
    }
}
