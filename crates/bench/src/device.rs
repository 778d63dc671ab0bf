//! Watches the block device under a folder. Everything that the machine does to the device counts.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use procfs::DiskStat;

use crate::results::{Device, Moment};

const FIRST_INTERVAL: Duration = Duration::from_millis(250);
/// A longer run is thinned to keep within this.
const MOST_MOMENTS: usize = 2000;
const SECTOR: f64 = 512.0;

fn read(device: u64) -> Option<DiskStat> {
    let numbers = (rustix::fs::major(device) as i32, rustix::fs::minor(device) as i32);
    procfs::diskstats().ok()?.into_iter().find(|disk| (disk.major, disk.minor) == numbers)
}

/// Goes on until `ended` hangs up. None if no block device is in sight, as under a network mount.
pub fn watch(folder: &Path, ended: Receiver<()>) -> Option<Device> {
    let device = folder.metadata().ok()?.dev();
    let (began, mut interval, mut is_last) = (Instant::now(), FIRST_INTERVAL, false);
    let mut samples = vec![(0.0, read(device)?)];
    while !is_last {
        is_last = ended.recv_timeout(interval) != Err(RecvTimeoutError::Timeout);
        samples.push((began.elapsed().as_secs_f64(), read(device)?));
        if samples.len() > MOST_MOMENTS {
            (samples, interval) = (samples.into_iter().step_by(2).collect(), interval * 2);
        }
    }
    let moment = |pair: &[(f64, DiskStat)]| {
        let change = |field: fn(&DiskStat) -> u64| field(&pair[1].1).saturating_sub(field(&pair[0].1)) as f64;
        let (span, operations) = (pair[1].0 - pair[0].0, change(|disk| disk.reads + disk.writes));
        Moment {
            seconds: pair[1].0,
            read_mb_per_second: change(|disk| disk.sectors_read) * SECTOR / 1e6 / span,
            write_mb_per_second: change(|disk| disk.sectors_written) * SECTOR / 1e6 / span,
            iops: operations / span,
            latency_ms: change(|disk| disk.time_reading + disk.time_writing) / operations.max(1.0),
        }
    };
    Some(Device { name: samples[0].1.name.clone(), timeline: samples.windows(2).map(moment).collect() })
}
