//! Goes through the folder, or through a list of its paths, and finds what the rules choose.

use std::collections::HashSet;
use std::ops::ControlFlow;

use feedfs_store::{HIDDEN, LONGEST_KEY};

use super::local::{Kind, Local, trouble};
use crate::filter::Filter;
use crate::stage::tree::{self, Tree};
use crate::{Error, Result};

pub enum Finding {
    Chosen(Local),
    Excluded,
    /// With its path.
    Unfit(String, Error),
}

pub struct Walk<'a, F> {
    pub tree: &'a Tree,
    pub filter: &'a Filter,
    /// What each key begins with.
    pub prefix: &'a str,
    pub folds_backslashes: bool,
    /// It breaks when nobody listens any more.
    pub tell: F,
}

impl<F: FnMut(Finding) -> ControlFlow<()>> Walk<'_, F> {
    /// `folder` is empty for the top. Its depth is bounded by the length of a key.
    pub fn folder(&mut self, folder: &str) -> ControlFlow<()> {
        let mut names = match self.tree.names(folder) {
            Ok(names) => names,
            Err(error) => return (self.tell)(Finding::Unfit(format!("{folder}/"), trouble(error))),
        };
        names.retain(|name| !name.to_str().is_ok_and(tree::is_own));
        let above = if folder.is_empty() { String::new() } else { format!("{folder}/") };
        if names.is_empty() && !folder.is_empty() {
            return self.choose(&above, Ok(Kind::Folder));
        }
        for name in names {
            let path = format!("{above}{}", name.to_string_lossy());
            if name.to_str().is_ok() {
                self.entry(&path)?;
            } else if self.filter.accepts(&path) || self.filter.may_accept_below(&format!("{path}/")) {
                // It cannot be looked at by this path, so it may be a file or a folder.
                (self.tell)(Finding::Unfit(path, Error::Local("its name is not UTF-8, as a key must be".into())))?;
            }
        }
        ControlFlow::Continue(())
    }

    fn entry(&mut self, path: &str) -> ControlFlow<()> {
        let kind = Kind::at(self.tree, path);
        if !matches!(kind, Ok(Kind::Folder)) {
            return self.choose(path, kind);
        }
        let below = format!("{path}/");
        if !self.filter.may_accept_below(&below) {
            return (self.tell)(Finding::Excluded);
        }
        match self.check(&below) {
            Ok(()) => self.folder(path),
            Err(error) => (self.tell)(Finding::Unfit(below, error)),
        }
    }

    pub fn list(&mut self, paths: &[String]) -> ControlFlow<()> {
        let mut seen = HashSet::new();
        for line in paths {
            let mut path = line.as_str();
            let mut kind = self.listed(path);
            // Spaces at the ends count only where a name really has them.
            if matches!(kind, Err(Error::NotFound)) && path.trim() != path {
                path = path.trim();
                kind = self.listed(path);
            }
            let is_own = path.rsplit('/').next().is_some_and(tree::is_own);
            if !is_own && seen.insert(path) {
                self.choose(path, kind)?;
            }
        }
        ControlFlow::Continue(())
    }

    fn listed(&self, path: &str) -> Result<Kind> {
        // Before the look, since `..` would lead outside.
        tree::check(path)?;
        match Kind::at(self.tree, path)? {
            Kind::Folder => Err(Error::IsFolder),
            kind => Ok(kind),
        }
    }

    /// `key` is the part after the prefix, and ends in `/` for a folder.
    fn choose(&mut self, key: &str, kind: Result<Kind>) -> ControlFlow<()> {
        if !self.filter.accepts(key) {
            return (self.tell)(Finding::Excluded);
        }
        let finding = match self.check(key).and(kind) {
            Ok(kind) => Finding::Chosen(Local { path: key.trim_end_matches('/').into(), kind }),
            Err(error) => Finding::Unfit(key.into(), error),
        };
        (self.tell)(finding)
    }

    fn check(&self, key: &str) -> Result<()> {
        let flaw = if self.prefix.len() + key.len() > LONGEST_KEY {
            format!("its key would be longer than {LONGEST_KEY} bytes")
        } else if self.folds_backslashes && key.contains('\\') {
            "this store would take the \\ in its name for a /".into()
        } else if key.split('/').any(|name| name.starts_with(HIDDEN) || name.starts_with(tree::OWN)) {
            "feedfs keeps such names for its own files".into()
        } else {
            return Ok(());
        };
        Err(Error::Local(flaw))
    }
}
