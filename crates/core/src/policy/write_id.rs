//! The id that each written object carries in its metadata, and what other mounts can learn from it.
//!
//! | Written by | Id |
//! |---|---|
//! | a draft | `DRAFT-ATTEMPT`, and if it only added to the object before it, `~SINCE.KEY.ROOT` |
//! | a file's rename | `RENAME_m`, and a mark for each of the last few objects that it was copied from |
//! | a folder's rename | the same with `_t`, since such a copy is tentative: a failure takes it back |

use feedfs_store::{Head, Meta};

const MARK: usize = 8;
const MOST_MARKS: usize = 8;

fn mark(parts: &[&str]) -> String {
    blake3::hash(parts.join("\n").as_bytes()).to_hex()[..MARK].to_owned()
}

/// Whether the draft or the rename with this id wrote the object, in any attempt.
pub fn is_by(head: &Head, id: &str) -> bool {
    head.write_id.as_ref().is_some_and(|write_id| write_id.starts_with(id))
}

/// Which of a draft's attempts wrote the object, if any did.
pub fn attempt_of(head: &Head, draft: &str) -> Option<u64> {
    let rest = head.write_id.as_ref()?.strip_prefix(draft)?.strip_prefix('-')?;
    rest.split('~').next()?.parse().ok()
}

/// A run of versions of one key, each of which begins with all the bytes of the one before.
#[derive(Clone, Debug, PartialEq)]
pub struct Lineage {
    /// The store's time of the first version.
    since: i64,
    key: String,
    root: String,
}

impl Lineage {
    pub fn starting_at(key: &str, meta: &Meta) -> Self {
        Self { since: meta.modified, key: mark(&[key]), root: mark(&[&meta.version.0]) }
    }

    /// The one that a version belongs to, or else would start.
    pub fn of(key: &str, head: &Head) -> Self {
        Self::stated(key, head).unwrap_or_else(|| Self::starting_at(key, &head.meta))
    }

    fn stated(key: &str, head: &Head) -> Option<Self> {
        let (_, stated) = head.write_id.as_ref()?.split_once('~')?;
        let [since, own_key, root] = stated.split('.').collect::<Vec<_>>()[..] else { return None };
        // Other tools copy metadata along with an object.
        if own_key != mark(&[key]) {
            return None;
        }
        Some(Self { since: since.parse().ok()?, key: own_key.into(), root: root.into() })
    }
}

/// Whether `new` begins with all the bytes of `old`. `known` is the lineage of `old`, if that has been seen.
pub fn extends(key: &str, new: &Head, old: &Meta, known: Option<&Lineage>) -> bool {
    let Some(lineage) = Lineage::stated(key, new) else { return false };
    // A key has one history, so whatever it held after the first version is part of the run. Times are in whole
    // seconds, and that of this mount's own write is the reply's.
    let came_after_root = old.modified > lineage.since + 1;
    let is_member = known == Some(&lineage) || lineage.root == mark(&[&old.version.0]) || came_after_root;
    is_member && new.meta.size >= old.size
}

pub fn of_draft(draft: &str, attempt: u64, lineage: Option<&Lineage>) -> String {
    match lineage {
        Some(Lineage { since, key, root }) => format!("{draft}-{attempt}~{since}.{key}.{root}"),
        None => format!("{draft}-{attempt}"),
    }
}

/// The marks of an object itself and of those that it was copied from, the latest first.
fn ancestry(key: &str, head: &Head) -> Vec<String> {
    let write_id = head.write_id.as_deref().unwrap_or("");
    let earlier = write_id.split_once('_').and_then(|(_, rest)| rest.get(1..)).unwrap_or("");
    let earlier =
        earlier.as_bytes().as_chunks::<MARK>().0.iter().map(|mark| String::from_utf8_lossy(mark).into_owned());
    std::iter::once(mark(&[key, &head.meta.version.0, write_id])).chain(earlier).take(MOST_MARKS).collect()
}

pub fn of_copy(rename: &str, is_tentative: bool, original_key: &str, original: &Head) -> String {
    format!("{rename}_{}{}", if is_tentative { 't' } else { 'm' }, ancestry(original_key, original).concat())
}

pub fn is_tentative(head: &Head) -> bool {
    head.write_id.as_ref().is_some_and(|write_id| write_id.contains("_t"))
}

/// Whether another rename may be about to delete `target`, in the belief that `source` keeps its bytes safe.
///
/// On S3 a version is a hash of the content. If `source` were copied over `target`, that deletion would take the copy for
/// the object that it had meant, while `source` is deleted in turn, and the bytes would be under neither name.
pub fn may_be_deleted_for(target: (&str, &Head), source: (&str, &Head)) -> bool {
    let of_target = ancestry(target.0, target.1);
    let of_source = ancestry(source.0, source.1);
    if is_tentative(target.1) {
        return of_target.iter().any(|mark| of_source.contains(mark));
    }
    of_source[1..].contains(&of_target[0])
}

#[cfg(test)]
pub(crate) mod tests {
    use feedfs_store::{Link, Properties, Version};

    use super::*;

    pub fn head(version: &str, size: u64, modified: i64, write_id: &str) -> Head {
        let meta = Meta { size, modified, version: Version(version.into()), surcharged: false, link: Link::No };
        let write_id = (!write_id.is_empty()).then(|| write_id.into());
        Head { meta, write_id, checksum: None, properties: Properties::default() }
    }

    #[test]
    fn only_versions_of_one_run_extend_each_other() {
        let root = head("a", 1, 100, "first-1");
        let lineage = Lineage::of("log", &root);
        let grown = |version, size, modified| head(version, size, modified, &of_draft("next", 1, Some(&lineage)));
        let (soon, later, last) = (grown("b", 2, 100), grown("c", 3, 105), grown("d", 4, 110));
        assert!(extends("log", &last, &root.meta, None) && extends("log", &last, &later.meta, None));
        assert!(extends("log", &last, &soon.meta, Some(&Lineage::of("log", &soon))));

        let replaced_by_root = head("z", 1, 100, "");
        assert!(!extends("log", &last, &replaced_by_root.meta, Some(&Lineage::of("log", &replaced_by_root))));
        assert!(!extends("copied elsewhere", &last, &root.meta, None));
        assert!(!extends("log", &head("e", 9, 120, "rewrite-1"), &last.meta, Some(&lineage)));
    }
}
