//! The one retry loop.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{Error, Result};

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
/// How many of a store's windows one piece of work waits out. Others who share the limit may use up every one.
const MOST_WINDOWS: u32 = 4;

/// Work that is safe to repeat. A closure that returns a future is one.
pub trait Repeatable<T> {
    /// `failures` counts the attempts before this one.
    fn attempt(&mut self, failures: u32) -> impl Future<Output = Result<T>> + Send;
}

impl<T, F, Sending> Repeatable<T> for F
where
    F: Fn() -> Sending,
    Sending: Future<Output = Result<T>> + Send,
{
    fn attempt(&mut self, _: u32) -> impl Future<Output = Result<T>> + Send {
        self()
    }
}

/// How one attempt ended.
pub enum Attempted<'a> {
    /// It was the last, and failed if there is an error.
    Last(Option<&'a Error>),
    Again(&'a Error),
}

/// Repeats `work` until it succeeds, fails in a way that will not pass, or has failed for as long as patience lasts.
/// The wait for a store's next window takes no patience, since the store has said when it will answer.
pub async fn retry<T>(patience: Duration, work: &mut impl Repeatable<T>, hear: impl Fn(Attempted)) -> Result<T> {
    let mut began = Instant::now();
    let mut failures = 0;
    let mut windows = 0;
    loop {
        // Only an attempt that began after patience ran out proves that the store is still away.
        let is_last = failures > 0 && began.elapsed() >= patience;
        let error = match work.attempt(failures).await {
            Err(error) if error.is_retryable() && !is_last => error,
            outcome => {
                hear(Attempted::Last(outcome.as_ref().err()));
                return outcome;
            }
        };
        hear(Attempted::Again(&error));
        tracing::debug!("trying again: {error}");
        let asked_for = match error {
            Error::Rationed(_, pause) if windows < MOST_WINDOWS => {
                windows += 1;
                began += pause;
                pause
            }
            Error::Throttled(_, pause) | Error::Rationed(_, pause) => pause.min(patience),
            _ => Duration::ZERO,
        };
        let pause = LONGEST_BACKOFF.min(FIRST_BACKOFF * 2u32.pow(failures.min(10)));
        failures += 1;
        sleep(asked_for + pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(150);
    const WINDOW: Duration = Duration::from_secs(300);

    /// A store whose windows are used up until this time.
    async fn ask_until(open: Instant) -> Result<()> {
        let mut ask = || async move {
            if Instant::now() < open { Err(Error::Rationed("used up".into(), WINDOW)) } else { Ok(()) }
        };
        retry(PATIENCE, &mut ask, |_| {}).await
    }

    #[tokio::test(start_paused = true)]
    async fn windows_longer_than_patience_are_waited_out_but_not_for_ever() {
        assert!(ask_until(Instant::now() + 2 * WINDOW).await.is_ok());
        let began = Instant::now();
        assert!(ask_until(began + 100 * WINDOW).await.is_err());
        assert!(began.elapsed() < (MOST_WINDOWS + 1) * WINDOW);
    }
}
