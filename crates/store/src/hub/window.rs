//! One of the Hub's rate limits: so many requests in each window of a few minutes. Its replies say what is left, and
//! requests are counted off in between, so that none is sent only to be refused.
//! https://huggingface.co/docs/hub/rate-limits

use std::time::Duration;

use http::{HeaderMap, header};
use tokio::time::Instant;

use crate::Quota;
use crate::web::reply::text;

const USUAL_LENGTH: Duration = Duration::from_secs(300);
/// Whatever a reply says.
const LONGEST_WAIT: u64 = 600;
/// Replies give whole seconds, and take time to arrive.
const SAME_END: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
struct Count {
    limit: u64,
    left: u64,
    ends: Instant,
    length: Duration,
}

pub struct Window {
    /// As the headers name it.
    name: &'static str,
    /// None until a reply has told. Mirrors never do.
    count: Option<Count>,
    /// From a refusal's `Retry-After`.
    closed_until: Option<Instant>,
}

impl Window {
    pub fn new(name: &'static str) -> Self {
        Self { name, count: None, closed_until: None }
    }

    pub fn quota(&mut self, now: Instant) -> Option<Quota> {
        let count = self.count.as_mut()?;
        if count.ends <= now {
            *count = Count { left: count.limit, ends: now + count.length, ..*count };
        }
        Some(Quota { limit: count.limit, left: count.left, renews_in: count.ends - now })
    }

    /// How long no request may be sent, if none may now.
    pub fn wait(&mut self, now: Instant) -> Option<Duration> {
        let used_up = self.quota(now).filter(|quota| quota.left == 0).map(|quota| quota.renews_in);
        let closed = self.closed_until.filter(|until| *until > now).map(|until| until - now);
        used_up.max(closed)
    }

    /// Counts one request off, or says how long it has to wait.
    pub fn take(&mut self, now: Instant) -> Result<(), Duration> {
        if let Some(wait) = self.wait(now) {
            return Err(wait);
        }
        if let Some(count) = &mut self.count {
            count.left -= 1;
        }
        Ok(())
    }

    /// Takes in `RateLimit: "NAME";r=LEFT;t=SECONDS` and `RateLimit-Policy: "fixed window";"NAME";q=LIMIT;w=SECONDS`.
    pub fn hear(&mut self, headers: &HeaderMap, now: Instant) {
        let number = |header, letter| self.parameter(headers, header, letter);
        let Some((left, seconds)) = number("ratelimit", "r").zip(number("ratelimit", "t")) else { return };
        let most_seen = self.count.map_or(0, |count| count.limit).max(left.saturating_add(1));
        let limit = number("ratelimit-policy", "q").unwrap_or(most_seen).max(1);
        let length = number("ratelimit-policy", "w").map_or(USUAL_LENGTH, bounded);
        let heard = Count { limit, left, ends: now + bounded(seconds), length };
        let is_same = |known: &Count| known.ends.max(heard.ends) - known.ends.min(heard.ends) <= SAME_END;
        // A reply knows nothing of the requests that were sent after its own.
        let left = self.count.filter(is_same).map_or(left, |known| known.left.min(left));
        self.count = Some(Count { left, ..heard });
    }

    /// Takes in a 429.
    pub fn refused(&mut self, headers: &HeaderMap, now: Instant) {
        if let Some(seconds) = text(headers, header::RETRY_AFTER).and_then(|after| after.trim().parse().ok()) {
            self.closed_until = Some(now + bounded(seconds));
        }
    }

    fn parameter(&self, headers: &HeaderMap, header: &str, letter: &str) -> Option<u64> {
        let values = headers.get_all(header).into_iter().filter_map(|value| value.to_str().ok());
        let mut limits = values.flat_map(|value| value.split(',')).map(|limit| limit.split(';').map(str::trim));
        let mut own = limits.find(|words| words.clone().any(|word| word.trim_matches('"') == self.name))?;
        own.find_map(|word| word.strip_prefix(letter)?.strip_prefix('=')?.parse().ok())
    }
}

/// With one more, because a reply may have rounded down.
fn bounded(seconds: u64) -> Duration {
    Duration::from_secs(seconds.min(LONGEST_WAIT) + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn told(state: &str) -> HeaderMap {
        let policy = r#""fixed window";"api";q=500;w=300, "fixed window";"resolvers";q=3000;w=300"#;
        let headers = [("ratelimit", state), ("ratelimit-policy", policy)];
        headers.into_iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn requests_are_counted_off_and_a_late_reply_gives_none_back() {
        let now = Instant::now();
        let mut window = Window::new("resolvers");
        window.hear(&told(r#""api";r=0;t=200"#), now);
        assert_eq!((window.take(now), window.quota(now)), (Ok(()), None));

        window.hear(&told(r#""resolvers";r=2;t=200"#), now);
        assert_eq!([window.take(now), window.take(now)], [Ok(()); 2]);
        window.hear(&told(r#""resolvers"; r=1; t=200"#), now);
        let wait = window.take(now).unwrap_err();
        assert_eq!(wait.as_secs(), 201);

        assert_eq!(window.take(now + wait), Ok(()));
        assert_eq!(window.quota(now + wait).unwrap().left, 2999);
    }

    #[test]
    fn no_reply_stops_requests_for_long() {
        let now = Instant::now();
        let mut window = Window::new("api");
        window.hear(&told(r#""api";r=0;t=18446744073709551615"#), now);
        assert_eq!(window.wait(now), Some(bounded(LONGEST_WAIT)));
        window.hear(&told(r#""api";r=499;t=300"#), now);
        assert_eq!(window.wait(now), None);
    }
}
