//! `feedfs warm`.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, bail, ensure};
use bytesize::ByteSize;
use clap::ArgMatches;
use feedfs_core::filter::{Filter, Rule};
use feedfs_core::fs::Expected;

use super::progress::{Meter, report_failures, summary};
use super::rules::Rules;
use crate::control::{Client, Request, mount_root};

#[derive(clap::Args)]
pub struct Warm {
    /// Files or folders in a feedfs mount. With --order, the one folder that its paths are relative to
    #[arg(value_name = "PATH", required_unless_present = "order")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    rules: Rules,
    /// A list of the files that will be read next, one a line, or - for standard input. An offset and a length
    /// may follow a file. The command returns at once, and the mount stays just ahead of the reader
    #[arg(long, value_name = "FILE")]
    order: Option<PathBuf>,
}

/// Paths below each mount's root.
type ByMount = BTreeMap<PathBuf, Vec<String>>;

impl Warm {
    pub fn run(self, matches: &ArgMatches) -> anyhow::Result<()> {
        let rules = self.rules.in_order(matches);
        match &self.order {
            Some(list) => self.announce(list, &Filter::new(&rules)?),
            None => self.fill(&rules),
        }
    }

    fn fill(&self, rules: &[Rule]) -> anyhow::Result<()> {
        let mut mounts = ByMount::new();
        for path in &self.paths {
            let (root, below) = locate(path)?;
            mounts.entry(root).or_default().push(below);
        }
        for (root, paths) in mounts {
            let (began, mut meter) = (Instant::now(), Meter::new()?);
            let done =
                Client::connect(&root)?.ask(&Request::Warm { paths, rules: rules.to_vec() }, |now| meter.show(now));
            drop(meter);
            let done = done?;
            println!("{} are cached, after {:.1} s", summary(&done), began.elapsed().as_secs_f64());
            report_failures(&done, "fetched")?;
            let missing = ByteSize(done.bytes - done.bytes_done).display().si();
            ensure!(
                done.without_room == 0,
                "the cache has no room for the other {missing}; mount with a larger --cache-size"
            );
        }
        Ok(())
    }

    fn announce(&self, list: &Path, filter: &Filter) -> anyhow::Result<()> {
        let base = match &self.paths[..] {
            [] => Path::new("."),
            [base] => base,
            _ => bail!("with --order, give at most one PATH: the folder that the listed paths are relative to"),
        };
        let mut mounts = BTreeMap::<PathBuf, Vec<Expected>>::new();
        let mut folders = HashMap::new();
        let mut files = HashMap::new();
        for (number, line) in crate::settings::read_list(list)? {
            // A spreadsheet saves an empty row so.
            if line.trim_matches([',', ';', ' ']).is_empty() {
                continue;
            }
            let place = || format!("line {number} of {}", list.display());
            // A file's own name may end in two numbers.
            let ranged = split_range(&line)
                .filter(|(path, _)| *files.entry((*path).to_owned()).or_insert_with(|| base.join(path).is_file()));
            let (path, range) = match ranged {
                Some((path, range)) => (path, Some(range.with_context(place)?)),
                // Spaces at the ends count only where a name really has them.
                None if line.trim() != line && base.join(&line).exists() => (line.as_str(), None),
                None => (line.trim(), None),
            };
            if !filter.accepts(path) {
                continue;
            }
            // Only folders are resolved here. The mount looks up the files much faster, many at a time.
            let (folder, name) = path.split_at(feedfs_store::folder_of(path).len());
            if !folders.contains_key(folder) {
                folders.insert(folder.to_owned(), locate(&base.join(folder)).with_context(place)?);
            }
            let (root, below) = &folders[folder];
            let path = if below.is_empty() { name.into() } else { format!("{below}/{name}") };
            mounts.entry(root.clone()).or_default().push(Expected { path, range });
        }
        ensure!(!mounts.is_empty(), "{} lists no files that the rules let through", list.display());
        for (root, order) in mounts {
            let (request, noun) = if order.iter().any(|step| step.range.is_some()) {
                (Request::Ranges(order), "ranges")
            } else {
                (Request::Order { paths: order.into_iter().map(|step| step.path).collect() }, "files")
            };
            let done = Client::connect(&root)?.ask(&request, |_| {})?;
            println!("{} will fetch {} {noun} just ahead of their reader", root.display(), done.files_done);
            report_failures(&done, "fetched")?;
        }
        Ok(())
    }
}

/// A path, an offset and a length, with spaces, tabs, commas or semicolons between them. Each may be in quotes.
fn split_range(line: &str) -> Option<(&str, anyhow::Result<Range<u64>>)> {
    let is_between = |c: char| c.is_whitespace() || ",;\"".contains(c);
    let (rest, length) = line.trim_end_matches(is_between).rsplit_once(is_between)?;
    let (path, offset) = rest.trim_end_matches(is_between).rsplit_once(is_between)?;
    let is_number = |word: &str| word.trim_start_matches('-').starts_with(|c: char| c.is_ascii_digit());
    let number = |word: &str| word.parse::<u64>().with_context(|| format!("{word:?} is not a whole number of bytes"));
    let range = || {
        let start = number(offset)?;
        Ok(start..start.saturating_add(number(length)?))
    };
    (is_number(offset) && is_number(length))
        .then(|| (path.trim_end_matches(is_between).trim_start().trim_start_matches('"'), range()))
}

/// The root of the mount that holds a path, and the path below that.
fn locate(path: &Path) -> anyhow::Result<(PathBuf, String)> {
    let real = path.canonicalize().with_context(|| format!("cannot open {}", path.display()))?;
    let root = mount_root(&real).with_context(|| format!("{} is not in a feedfs mount of yours", real.display()))?;
    Ok((root.into(), real.strip_prefix(root)?.to_string_lossy().into()))
}
