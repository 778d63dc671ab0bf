//! `--include` and `--exclude`, whose order on the command line matters.

use std::collections::BTreeMap;

use clap::ArgMatches;
use feedfs_core::filter::Rule;

#[derive(clap::Args)]
pub struct Rules {
    /// Leave out what matches, as in the AWS CLI. Of all rules, the last one that matches wins
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Take back what an earlier --exclude left out
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
}

impl Rules {
    pub fn in_order(&self, matches: &ArgMatches) -> Vec<Rule> {
        let places = |flag| matches.indices_of(flag).into_iter().flatten();
        let excludes = places("exclude").zip(self.exclude.iter().cloned().map(Rule::Exclude));
        let includes = places("include").zip(self.include.iter().cloned().map(Rule::Include));
        excludes.chain(includes).collect::<BTreeMap<_, _>>().into_values().collect()
    }
}
