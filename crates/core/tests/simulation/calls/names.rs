//! The system calls that make, move, remove and list names.

use std::rc::Rc;

use feedfs_core::fs::Kind;
use feedfs_core::{Error, Result};

use super::{Calls, MAKER, System, below};
use crate::kernel::{Kernel, with_retry};

/// Marks the mount as hazy if it is dropped.
struct Renaming<'a>(&'a System);

impl Drop for Renaming<'_> {
    fn drop(&mut self) {
        self.0.kernel.is_hazy.set(true);
    }
}

impl Calls {
    pub async fn unlink(&self, process: u32, path: &str) -> Result<()> {
        self.change_process(process, |deleter| deleter.is_deleting = true);
        let unlink = async |distrust| {
            let (parent, name) = self.kernel().parent_of(path, self.thread(process), distrust).await?;
            let _lock = parent.lock.write().await;
            let inode =
                self.kernel().find(&parent, name, self.thread(process), distrust).await?.ok_or(Error::NotFound)?;
            let _own_lock = inode.lock.write().await;
            let granted = self.grant(parent.key_of(name), None);
            let was_unlinked = inode.is_unlinked.replace(inode.kind == Kind::File);
            if self.system.is_bulk {
                let mut ledger = self.kernel().ledger.lock();
                ledger.count("deletions in bulk mode");
                ledger.unlinked_in_bulk.insert(parent.key_of(name));
            }
            let outcome = match inode.kind {
                Kind::Folder => self.kernel().fs.remove_folder(parent.ino, name.into()).await,
                _ => self.kernel().fs.unlink(parent.ino, name.into()).await,
            };
            granted.ended(&outcome, parent.key_of(name));
            inode.is_unlinked.set(was_unlinked || outcome.is_ok());
            outcome.inspect(|()| self.kernel().drop_name(&parent, name))
        };
        self.log(format!("remove {path}"), with_retry(unlink).await)
    }

    pub async fn make_folder(&self, process: u32, path: &str) -> Result<()> {
        let make = async |distrust| {
            let (parent, name) = self.kernel().parent_of(path, self.thread(process), distrust).await?;
            let _lock = parent.lock.write().await;
            if self.kernel().find(&parent, name, self.thread(process), distrust).await?.is_some() {
                return Err(Error::Exists);
            }
            self.kernel().enter(&parent, name, &self.kernel().fs.make_folder(parent.ino, name.into(), MAKER).await?);
            Ok(())
        };
        self.log(format!("mkdir {path}"), with_retry(make).await)
    }

    pub async fn rename(&self, process: u32, from: &str, to: &str) -> Result<()> {
        let _ = self.log(format!("begins to rename {from} to {to}"), Ok(()));
        self.change_process(process, |renamer| renamer.is_renaming = true);
        let outcome =
            with_retry(async |distrust| self.try_rename(self.thread(process), from, to, distrust).await).await;
        self.change_process(process, |renamer| renamer.is_renaming = false);
        self.log(format!("rename {from} to {to}"), outcome)
    }

    async fn try_rename(&self, thread: u32, from: &str, to: &str, distrust: bool) -> Result<()> {
        let kernel = self.kernel();
        let (old_parent, old_name) = kernel.parent_of(from, thread, distrust).await?;
        let (parent, name) = kernel.parent_of(to, thread, distrust).await?;
        let is_across = !Rc::ptr_eq(&parent, &old_parent);
        let _renaming = if is_across { Some(kernel.renaming.lock().await) } else { None };
        let (upper, lower) =
            if parent.is_within(&old_parent) { (&old_parent, &parent) } else { (&parent, &old_parent) };
        let _upper = upper.lock.write().await;
        let _lower = if is_across { Some(lower.lock.write().await) } else { None };
        let source = kernel.find(&old_parent, old_name, thread, distrust).await?.ok_or(Error::NotFound)?;
        let target = kernel.find(&parent, name, thread, distrust).await?;
        if parent.is_within(&source)
            || target.as_ref().is_some_and(|target| old_parent.is_within(target) || target.ino == source.ino)
        {
            return Err(Error::Invalid);
        }
        let key = parent.key_of(name);
        self.carry_names(&source.key(), &key);
        let granted = (source.kind == Kind::File).then(|| self.grant(key.clone(), None));
        let was_unlinked = target.as_ref().map(|target| target.is_unlinked.replace(target.kind == Kind::File));
        let (renaming, names) = (Renaming(&self.system), (source.key(), key.clone()));
        self.system.renames.borrow_mut().push(names.clone());
        let outcome = kernel.fs.rename((old_parent.ino, old_name.into()), (parent.ino, name.into()), true).await;
        std::mem::forget(renaming);
        // The kernel may have seen its files in the folder that it was to replace, before they moved back.
        if source.kind == Kind::Folder && target.is_some() && matches!(outcome, Err(Error::Store(_))) {
            kernel.is_hazy.set(true);
        }
        self.system.renames.borrow_mut().retain(|other| *other != names);
        granted.into_iter().for_each(|granted| granted.ended(&outcome, parent.key_of(name)));
        if let (Some(target), Some(was_unlinked)) = (&target, was_unlinked) {
            target.is_unlinked.set(was_unlinked || outcome.is_ok());
        }
        outcome?;
        kernel.rename(&source, (&old_parent, old_name), (&parent, name));
        Ok(())
    }

    /// Tells the works at or below `from` the names that they will have after a rename.
    pub(super) fn carry_names(&self, from: &str, to: &str) {
        let mut ledger = self.kernel().ledger.lock();
        for work in ledger.works.iter_mut().filter(|work| work.machine == self.system.machine) {
            let rests = work.keys.iter().filter_map(|key| below(key, from));
            work.keys.extend(rests.map(|rest| format!("{to}{rest}")).collect::<Vec<_>>());
        }
    }

    /// Each name, and whether it is a folder's.
    pub async fn list(&self, process: u32, path: &str) -> Result<Vec<(String, bool)>> {
        struct OpenFolder<'a>(&'a Kernel, u64);
        impl Drop for OpenFolder<'_> {
            fn drop(&mut self) {
                self.0.fs.release_folder(self.1);
            }
        }
        let kernel = self.kernel();
        let open = async |distrust| {
            let folder = kernel.resolve(path, self.thread(process), distrust).await?;
            let handle = kernel.fs.open_folder(folder.ino, self.thread(process)).await?;
            Ok((folder, OpenFolder(kernel, handle)))
        };
        let (folder, handle) = with_retry(open).await?;
        let (mut names, mut offset) = (Vec::new(), 0);
        loop {
            let (_lock, before) = (folder.lock.read().await, names.len());
            let page = kernel.fs.read_folder(folder.ino, handle.1, offset, 3, self.thread(process)).await;
            self.log(format!("list {path}"), page)?.hand_over(|name, next, node| {
                if name != "." && name != ".." {
                    names.push((name.to_owned(), kernel.enter(&folder, name, node).kind == Kind::Folder));
                }
                offset = next;
                true
            });
            if names.len() == before {
                return Ok(names);
            }
        }
    }
}
