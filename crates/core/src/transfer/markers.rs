//! Other tools' ways to mark the folder `d/`: an empty object `d` that says it is one, and Hadoop's `d_$folder$`.

use feedfs_store::{Error, Feature, Item, Page, Payload, Result, Target, new_id};

use super::Transfers;

const HADOOP_SUFFIX: &str = "_$folder$";

fn marked_by_hadoop(item: &Item) -> Option<String> {
    let name = item.key.strip_suffix(HADOOP_SUFFIX).filter(|name| !name.is_empty() && !name.ends_with('/'))?;
    item.meta.as_ref().is_some_and(|meta| meta.size == 0).then(|| format!("{name}/"))
}

impl Transfers {
    fn has_foreign_markers(&self) -> bool {
        self.store.capabilities().has(Feature::ForeignMarkers)
    }

    /// Turns Hadoop's markers from items into marked folders.
    pub(super) fn sort_out_markers(&self, page: &mut Page) {
        let found: Vec<_> = page.items.iter().filter_map(marked_by_hadoop).collect();
        if !found.is_empty() && self.has_foreign_markers() {
            self.store.capabilities().confirm(Feature::HadoopMarkers);
            page.items.retain(|item| marked_by_hadoop(item).is_none());
            page.marked.extend(found);
        }
    }

    /// `name` is a folder's key without its slash. This costs a request only in a bucket that is known to have such markers.
    pub async fn has_hadoop_marker(&self, name: &str) -> Result<bool> {
        if !self.store.capabilities().has(Feature::HadoopMarkers) {
            return Ok(false);
        }
        Ok(self.head(&format!("{name}{HADOOP_SUFFIX}")).await?.is_some_and(|head| head.meta.size == 0))
    }

    /// Whether the folder has a marker that a listing of it does not show.
    pub async fn has_outer_marker(&self, folder: &str) -> Result<bool> {
        let Some(name) = folder.strip_suffix('/').filter(|_| self.has_foreign_markers()) else { return Ok(false) };
        let hadoops = format!("{name}{HADOOP_SUFFIX}");
        let (plain, hadoops) = futures::try_join!(self.head(name), self.head(&hadoops))?;
        Ok(plain.is_some_and(|head| head.marks_folder()) || hadoops.is_some_and(|head| head.meta.size == 0))
    }

    /// Stores feedfs's own marker for `folder`, which ends in `/`. Returns false if its key was taken.
    pub async fn mark_folder(&self, folder: &str) -> Result<bool> {
        match self.put(&Target::new(folder, None, new_id()), &Payload::empty(), None).await {
            Err(Error::Conflict) => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    /// One attempt at deleting every marker of a folder.
    pub(super) async fn delete_markers(&self, folder: &str) -> Result<()> {
        let own = self.send_once(None, self.store.delete(folder, None));
        let Some(name) = folder.strip_suffix('/').filter(|_| self.has_foreign_markers()) else { return own.await };
        let hadoops = format!("{name}{HADOOP_SUFFIX}");
        futures::try_join!(own, self.delete_marker(name, false), self.delete_marker(&hadoops, true)).map(drop)
    }

    async fn delete_marker(&self, key: &str, is_marker_by_name: bool) -> Result<()> {
        let head = match self.send_head(key).await {
            Ok(Some(head)) if head.marks_folder() || (is_marker_by_name && head.meta.size == 0) => head,
            // The rights may end at the folder.
            Ok(_) | Err(Error::Denied(_)) => return Ok(()),
            Err(error) => return Err(error),
        };
        match self.send_once(None, self.store.delete(key, Some(&head.meta.version))).await {
            Err(Error::Conflict) => Ok(()),
            outcome => outcome,
        }
    }
}
