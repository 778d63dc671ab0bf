//! `--include` and `--exclude`, with the AWS CLI's meaning: every path starts included, and the last rule that matches
//! the whole path decides.

use glob::Pattern;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Rule {
    Include(String),
    Exclude(String),
}

#[derive(Clone, Debug, Default)]
pub struct Filter(Vec<(Pattern, bool)>);

impl Filter {
    pub fn new(rules: &[Rule]) -> Result<Self, glob::PatternError> {
        let compile = |rule: &Rule| match rule {
            Rule::Include(text) => Ok((pattern(text)?, true)),
            Rule::Exclude(text) => Ok((pattern(text)?, false)),
        };
        rules.iter().map(compile).collect::<Result<_, _>>().map(Self)
    }

    /// Accepts only what matches one of the patterns.
    pub fn only(patterns: &[String]) -> Result<Self, glob::PatternError> {
        let includes = patterns.iter().cloned().map(Rule::Include);
        Self::new(&[Rule::Exclude("*".into())].into_iter().chain(includes).collect::<Vec<_>>())
    }

    pub fn accepts(&self, path: &str) -> bool {
        self.0.iter().rev().find(|(pattern, _)| pattern.matches(path)).is_none_or(|(_, included)| *included)
    }

    /// False only if no path in this folder is accepted. It ends in `/`.
    pub fn may_accept_below(&self, folder: &str) -> bool {
        for (pattern, included) in self.0.iter().rev() {
            let text = pattern.as_str();
            let literal = &text[..text.find(['*', '?', '[']).unwrap_or(text.len())];
            if *included && (literal.starts_with(folder) || folder.starts_with(literal)) {
                return true;
            }
            // A last `*` also takes whatever follows the folder.
            if !included && text.ends_with('*') && pattern.matches(folder) {
                return false;
            }
        }
        true
    }
}

/// `glob` differs from the AWS CLI in two ways: `**` is special, and a `[` that is never closed is an error.
fn pattern(text: &str) -> Result<Pattern, glob::PatternError> {
    let mut text = text.to_owned();
    while text.contains("**") {
        text = text.replace("**", "*");
    }
    loop {
        let error = match Pattern::new(&text) {
            Ok(pattern) => return Ok(pattern),
            Err(error) => error,
        };
        let Some((at, '[')) = text.char_indices().nth(error.pos) else { return Err(error) };
        text.replace_range(at..=at, "[[]");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_in_the_aws_cli() {
        let matching = [("*.jpg", "a/b/c.jpg"), ("a?b", "a/b"), ("train/*", "train/a/b"), ("[^a]", "a")];
        let literal = [("[[]1]", "[1]"), ("a[", "a["), ("[!", "[!"), ("é[]", "é[]"), ("a**b", "a/x/b"), ("*", ".a")];
        for (text, path) in matching.into_iter().chain(literal) {
            assert!(pattern(text).unwrap().matches(path), "{text} {path}");
        }
        let folders = [("train", "train/x"), ("train/", "train/x"), ("/train/*", "train/x"), ("x.txt", "a/x.txt")];
        for (text, path) in folders.into_iter().chain([("**/x", "x"), ("*.JPG", "a.jpg"), ("{a,b}", "a")]) {
            assert!(!pattern(text).unwrap().matches(path), "{text} {path}");
        }
    }

    #[test]
    fn any_text_is_a_pattern_that_means_itself_if_it_has_no_wildcard() {
        let (mut random, letters) = (fastrand::Rng::with_seed(1), ['a', 'é', '/', '*', '?', '[', ']', '!', '-', '\\']);
        for _ in 0..20_000 {
            let text: String = (0..random.usize(..9)).map(|_| letters[random.usize(..letters.len())]).collect();
            let compiled = pattern(&text).unwrap_or_else(|error| panic!("{text}: {error}"));
            assert!(compiled.matches(&text) || text.contains(']'), "{text}");
            assert!(!compiled.matches(&format!("{text}a")) || text.contains(['*', ']']), "{text}");
        }
    }

    #[test]
    fn a_folder_is_ruled_out_only_with_all_that_it_could_hold() {
        let exclude = |text: &str| Rule::Exclude(text.into());
        let include = |text: &str| Rule::Include(text.into());
        let may_accept = |rules: &[Rule]| Filter::new(rules).unwrap().may_accept_below("a/b/");
        assert!(!may_accept(&[exclude("a/*")]) && !may_accept(&[include("*"), exclude("*/b/*")]));
        assert!(!may_accept(&[exclude("*"), include("c/*")]));
        assert!(may_accept(&[exclude("a/b/")]) && may_accept(&[exclude("a/b/c*")]));
        for wanted in ["*.jpg", "a/b/c", "a/?/c", "[a]/*"] {
            assert!(may_accept(&[exclude("*"), include(wanted)]), "{wanted}");
        }
    }

    #[test]
    fn the_last_matching_rule_wins() {
        let (all, images) = (Rule::Exclude("*".into()), Rule::Include("*.jpg".into()));
        let filter = Filter::new(&[all.clone(), images.clone()]).unwrap();
        assert!(filter.accepts("a.jpg") && !filter.accepts("a.txt"));
        assert!(!Filter::new(&[images.clone(), all]).unwrap().accepts("a.jpg"));
        assert!(Filter::new(&[images]).unwrap().accepts("a.txt"));
    }
}
