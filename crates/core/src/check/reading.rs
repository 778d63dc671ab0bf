//! The cases that change nothing. They use the objects that are there.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use feedfs_store::{Error, Feature, ListFrom, ListRequest, Meta, Version};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, timeout};

use super::{Check, Outcome, Verdict, misbehaviour, rate, read, require};
use crate::transfer::{Priority, Transfers};
use crate::{KIB, MIB};

const LATENCY_SAMPLES: usize = 9;
/// A bucket in the same region answers in a few tens of milliseconds.
const FAR_AWAY: Duration = Duration::from_millis(100);
const STREAMS: usize = 32;
const REQUEST: u64 = 4 * MIB;
/// Reading may be billed, so it stops at either.
const MOST_BYTES: u64 = 256 * MIB;
const READING_TIME: Duration = Duration::from_secs(4);

type Objects = Vec<(String, Meta)>;

fn request(prefix: &str, from: ListFrom, limit: usize) -> ListRequest {
    ListRequest { prefix: prefix.into(), deep: true, from, limit }
}

/// Also finds objects that can be read at no extra cost, the largest first.
async fn listing(transfers: &Transfers, prefix: &str, objects: &mut Objects) -> Outcome {
    let mut page = transfers.list(&request(prefix, ListFrom::Start, transfers.page_size())).await?;
    // A store may send empty pages while it looks for the first keys.
    while page.items.is_empty()
        && let Some(token) = page.next.take()
    {
        page = transfers.list(&request(prefix, ListFrom::Token(token), transfers.page_size())).await?;
    }
    let keys: Vec<_> = page.items.iter().map(|item| item.key.clone()).collect();
    let readable = page.items.into_iter().filter_map(|item| Some((item.key, item.meta?)));
    objects.extend(readable.filter(|(_, meta)| meta.size > 1 && !meta.surcharged));
    objects.sort_by_key(|(_, meta)| std::cmp::Reverse(meta.size));
    if keys.is_empty() && page.next.is_none() {
        return Ok((
            Verdict::Warning,
            "there is nothing below this prefix; check its spelling, unless it is new".into(),
        ));
    }
    let found = format!("{}{} keys", keys.len(), if page.next.is_some() { " or more" } else { "" });
    let mut is_parallel = transfers.store.capabilities().has(Feature::StartAfter) && !page.disordered;
    if let [first, _, _, ..] = &keys[..] {
        // Some stores take a limit of 1 for the question whether there is any key.
        let opening = transfers.list(&request(prefix, ListFrom::Start, 2)).await?;
        require(opening.next.is_some() || opening.items.len() > 2, "a short page of a listing does not go on")?;
        if is_parallel {
            let rest = transfers.list(&request(prefix, ListFrom::After(first.clone()), 2)).await;
            is_parallel = rest.is_ok_and(|rest| rest.items.iter().all(|item| item.key > *first));
        }
    }
    let pace = if is_parallel { "in parallel" } else { "one page at a time" };
    Ok((Verdict::Ok, format!("{found}; a huge folder is listed {pace}")))
}

async fn ranges(transfers: &Transfers, key: &str, meta: &Meta) -> Outcome {
    let end = meta.size.min(64 * KIB);
    let opening = read(transfers, key, meta, 0..end).await?;
    let inner = read(transfers, key, meta, end / 2..end).await?;
    require(inner == opening[end as usize / 2..], "two ranges of one object disagree")?;
    let head = transfers.head(key).await?;
    require(
        head.is_some_and(|head| head.meta.version == meta.version),
        "a lookup and a listing name different versions",
    )?;
    Ok((Verdict::Ok, "parts of an object can be read".into()))
}

async fn versions(transfers: &Transfers, key: &str, meta: &Meta) -> Outcome {
    let other = Meta { version: Version("1".into()), ..meta.clone() };
    match read(transfers, key, &other, 0..1).await {
        Err(Error::Gone) => Ok((Verdict::Ok, "a read is pinned to one version".into())),
        Err(error) => Err(error.into()),
        Ok(_) => Err(misbehaviour("a read of a version that does not exist succeeds")),
    }
}

async fn latency(transfers: &Transfers, key: &str) -> Outcome {
    if transfers.store.connection().commit.is_some() {
        return Ok((Verdict::Skipped, "a commit never changes, so lookups are answered from memory".into()));
    }
    let mut times = Vec::new();
    for _ in 0..LATENCY_SAMPLES {
        let began = Instant::now();
        transfers.head(key).await?;
        times.push(began.elapsed());
        if times.iter().sum::<Duration>() > READING_TIME {
            break;
        }
    }
    times.sort();
    let median = times[times.len() / 2];
    let found = format!("{:.1} ms a lookup", median.as_secs_f64() * 1e3);
    if median > FAR_AWAY {
        return Ok((Verdict::Warning, format!("{found}; a bucket in this machine's region would be faster")));
    }
    Ok((Verdict::Ok, found))
}

async fn throughput(transfers: &Transfers, objects: &Objects) -> Outcome {
    // A job may need the store's quota right after this.
    let most_objects = transfers.store.quota().map_or(usize::MAX, |quota| (quota.left / 10).max(1) as usize);
    let mut requests = Vec::new();
    let mut planned = 0;
    'objects: for (key, meta) in objects.iter().take(most_objects) {
        for start in (0..meta.size).step_by(REQUEST as usize) {
            if planned >= MOST_BYTES {
                break 'objects;
            }
            requests.push(Ok((key, meta, start..meta.size.min(start + REQUEST))));
            planned += REQUEST.min(meta.size - start);
        }
    }
    let arrived = &AtomicU64::new(0);
    let began = Instant::now();
    let reading = stream::iter(requests).boxed().try_for_each_concurrent(STREAMS, |(key, meta, range)| async move {
        let permit = transfers.admit(Priority::Demand, MIB).await;
        let mut download = transfers.download(permit, key, meta, range.clone());
        // In small pieces, so that a slow link has something to show when the time is up.
        for start in range.clone().step_by(256 * KIB as usize) {
            arrived.fetch_add(download.take((256 * KIB).min(range.end - start)).await?.len() as u64, Relaxed);
        }
        Ok::<_, Error>(())
    });
    timeout(READING_TIME, reading).await.unwrap_or(Ok(()))?;
    let bytes = arrived.load(Relaxed);
    let found = format!("{} over {:.1} MB, on up to {STREAMS} connections", rate(bytes, began), bytes as f64 / 1e6);
    let limit = if planned < MOST_BYTES { "; these objects are too small to fill a link" } else { "" };
    Ok((Verdict::Ok, found + limit))
}

impl Check<'_> {
    /// Only reads.
    pub async fn read(&mut self, prefix: &str) {
        let transfers = &*self.transfers.clone();
        let mut objects = Objects::new();
        self.case("listing", listing(transfers, prefix, &mut objects).boxed()).await;
        let Some((key, meta)) = objects.first() else {
            let nothing =
                async { Ok((Verdict::Skipped, "no object was found that can be read at no extra cost".into())) };
            self.case("reading", nothing.boxed()).await;
            self.case("latency", latency(transfers, &format!("{prefix}absent")).boxed()).await;
            return;
        };
        if self.case("reading", ranges(transfers, key, meta).boxed()).await == Verdict::Ok {
            self.case("versions", versions(transfers, key, meta).boxed()).await;
            self.case("latency", latency(transfers, key).boxed()).await;
            self.case("throughput", throughput(transfers, &objects).boxed()).await;
        }
    }
}
