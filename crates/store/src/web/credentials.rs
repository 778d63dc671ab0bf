//! Credentials from one provider, renewed before they expire.

use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use reqsign_core::time::Timestamp;
use reqsign_core::{Context, ProvideCredential, ProvideCredentialDyn, SignRequest};

use crate::{Error, Result};

/// Short-lived credentials are renewed halfway through their life instead.
const RENEW_BEFORE_EXPIRY: Duration = Duration::from_secs(300);
const RETRY_RENEWAL: Duration = Duration::from_secs(2);

pub trait Expiring: Clone + Send + Sync + Unpin + 'static {
    fn expiry(&self) -> Option<Timestamp>;
}

pub struct Credentials<C> {
    context: Context,
    provider: Box<dyn ProvideCredentialDyn<Credential = C>>,
    held: Mutex<Held<C>>,
    renewing: tokio::sync::Mutex<()>,
}

struct Held<C> {
    credential: C,
    renew_at: Option<SystemTime>,
}

impl<C: Expiring> Held<C> {
    fn new(credential: C) -> Self {
        let renew_at = credential.expiry().map(|expiry| {
            let expiry = expiry.as_system_time();
            let life = expiry.duration_since(SystemTime::now()).unwrap_or_default();
            expiry - RENEW_BEFORE_EXPIRY.min(life / 2)
        });
        Self { credential, renew_at }
    }

    fn is_due(&self) -> bool {
        self.renew_at.is_some_and(|at| at <= SystemTime::now())
    }
}

/// Only the provider's own summary is shown. Its causes may quote a file or a reply that holds a secret.
pub fn unloadable(error: impl std::fmt::Display) -> Error {
    Error::Denied(format!("cannot load the credentials: {error}"))
}

impl<C: Expiring> Credentials<C> {
    /// `advice` is the error when the provider finds none.
    pub async fn load(
        context: Context,
        provider: impl ProvideCredential<Credential = C>,
        advice: &str,
    ) -> Result<Self> {
        let found = provider.provide_credential(&context).await.map_err(unloadable)?;
        let held = Held::new(found.ok_or_else(|| Error::Denied(advice.into()))?);
        Ok(Self { context, provider: Box::new(provider), held: held.into(), renewing: Default::default() })
    }

    pub fn current(&self) -> C {
        self.held.lock().credential.clone()
    }

    pub async fn sign(
        &self,
        signer: &impl SignRequest<Credential = C>,
        request: &mut http::request::Parts,
    ) -> Result<()> {
        if self.held.lock().is_due() {
            self.renew().await;
        }
        let signed = signer.sign_request(&self.context, request, Some(&self.current()), None).await;
        signed.map_err(|error| Error::Transient(format!("cannot sign the request: {error}")))
    }

    /// Makes the next request look for new credentials. Returns whether these were past their time.
    pub fn expire(&self) -> bool {
        let mut held = self.held.lock();
        held.renew_at = Some(SystemTime::now());
        held.credential.expiry().is_some_and(|expiry| expiry.as_system_time() <= SystemTime::now() + RETRY_RENEWAL)
    }

    async fn renew(&self) {
        // One request renews. The others go on with the old credentials, which are still good.
        let Ok(_turn) = self.renewing.try_lock() else { return };
        match self.provider.provide_credential_dyn(&self.context).await {
            Ok(Some(credential)) => *self.held.lock() = Held::new(credential),
            failed => {
                let cause = failed.err().map_or("none found".into(), |error| error.to_string());
                tracing::warn!("cannot renew the credentials: {cause}");
                self.held.lock().renew_at = Some(SystemTime::now() + RETRY_RENEWAL);
            }
        }
    }
}
