//! What one store can do. A backend starts from what its vendor documents, and corrects that from the replies.

use parking_lot::Mutex;

use crate::Target;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// A listing can begin at any key.
    StartAfter,
    /// A listing's prefix need not end in `/`.
    AnyPrefix,
    /// S3's second version of the listing request.
    ListV2,
    /// S3 can percent-encode the keys of a listing.
    EncodedKeys,
    /// Other tools may have marked a folder `d/` with an empty object named `d` or `d_$folder$`.
    ForeignMarkers,
    /// Markers of the second kind are in use, so a lookup tries that name too.
    HadoopMarkers,
    /// Folders are resources of their own, which outlast their files.
    RealFolders,
    /// An object can be stored only in a folder that has been made.
    NeedsFolders,
    /// An object's name may end in `/`.
    SlashNames,
    /// A `\` in a name is taken for a `/`, so such a name is another object's.
    FoldsBackslashes,
    Crc32c,
    Md5,
    /// An object can be copied within the store.
    Copies,
    /// So can one of more than 5 GiB, in one piece.
    LargeCopies,
    /// A copy can be given an encryption key.
    KeyedCopies,
    /// A range of an object can be a part of an upload.
    PartCopies,
    /// The parts of an upload may differ in size. Otherwise only the last may.
    UnevenParts,
    /// An upload's parts outlast its commit, until it is also aborted.
    LastingParts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    Absent,
    /// It is used until a reply shows that the store lacks it.
    Assumed,
    /// No reply can take it away.
    Present,
}

/// A kind of conditional request. Stores have taken these up one by one, so each is known apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    PutNew,
    PutOver,
    CommitNew,
    CommitOver,
    CopyNew,
    CopyOver,
    Delete,
    /// On the original of a copied part.
    PartSource,
}

impl Guard {
    pub const COUNT: usize = Self::PartSource as usize + 1;

    pub fn of_put(target: &Target) -> Self {
        if target.replaces.is_none() { Self::PutNew } else { Self::PutOver }
    }

    pub fn of_commit(target: &Target) -> Self {
        if target.replaces.is_none() { Self::CommitNew } else { Self::CommitOver }
    }

    pub fn of_copy(target: &Target) -> Self {
        if target.replaces.is_none() { Self::CopyNew } else { Self::CopyOver }
    }
}

/// What the store does with a condition. Unless it is enforced, the caller has to look first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Enforcement {
    Untested,
    Enforced,
    /// Only while there is an object. A write over one that has been deleted succeeds, as on MinIO.
    WhileThere,
    /// The store takes the request whether or not the condition holds.
    Ignored,
    /// The store takes the request only without it.
    Refused,
}

/// How a condition names an ETag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Spelling {
    Quoted,
    Bare,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Condition {
    pub enforcement: Enforcement,
    pub spelling: Spelling,
    /// A request has succeeded with it, so a refusal means what it says.
    pub is_understood: bool,
}

#[derive(Debug)]
pub struct Capabilities {
    /// The most keys that one request lists.
    pub page_size: usize,
    features: Mutex<[Support; Feature::LastingParts as usize + 1]>,
    conditions: Mutex<[Condition; Guard::COUNT]>,
}

impl Capabilities {
    /// With these features, and no others.
    pub fn new(present: &[Feature], enforcement: Enforcement) -> Self {
        let is_understood = enforcement == Enforcement::Enforced;
        let condition = Condition { enforcement, spelling: Spelling::Quoted, is_understood };
        let capabilities = Self {
            page_size: 1000,
            features: Mutex::new(std::array::from_fn(|_| Support::Absent)),
            conditions: Mutex::new([condition; Guard::COUNT]),
        };
        for feature in present {
            capabilities.set(*feature, Support::Present);
        }
        capabilities
    }

    pub fn with_page_size(self, page_size: usize) -> Self {
        Self { page_size, ..self }
    }

    pub fn support(&self, feature: Feature) -> Support {
        self.features.lock()[feature as usize]
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.support(feature) != Support::Absent
    }

    pub fn set(&self, feature: Feature, support: Support) {
        self.features.lock()[feature as usize] = support;
    }

    /// A request that used the feature has succeeded.
    pub fn confirm(&self, feature: Feature) {
        self.set(feature, Support::Present);
    }

    /// A request that used the feature was refused. Returns whether that may be why, and if so it is not used again.
    pub fn suspect(&self, feature: Feature) -> bool {
        let support = &mut self.features.lock()[feature as usize];
        if *support == Support::Assumed {
            tracing::info!("the store seems to lack {feature:?}; going on without that");
            *support = Support::Absent;
        }
        *support == Support::Absent
    }

    pub fn enforcement(&self, guard: Guard) -> Enforcement {
        self.condition(guard).enforcement
    }

    pub fn enforces(&self, guard: Guard) -> bool {
        self.enforcement(guard) == Enforcement::Enforced
    }

    /// Takes in the result of a trial. A condition that is no longer sent stays so.
    pub fn tested(&self, guard: Guard, found: Enforcement) {
        self.change(guard, |condition| {
            if condition.enforcement != Enforcement::Refused {
                condition.enforcement = found;
            }
        });
    }

    pub(crate) fn condition(&self, guard: Guard) -> Condition {
        self.conditions.lock()[guard as usize]
    }

    fn change(&self, guard: Guard, change: impl FnOnce(&mut Condition)) {
        change(&mut self.conditions.lock()[guard as usize]);
    }

    pub(crate) fn understood(&self, guard: Guard) {
        self.change(guard, |condition| condition.is_understood = true);
    }

    pub(crate) fn refused(&self, guard: Guard) {
        tracing::info!("the store takes no condition on {guard:?}; each such request now follows a look at its key");
        self.change(guard, |condition| condition.enforcement = Enforcement::Refused);
    }

    /// A condition in this spelling failed although it held. Many requests may report the same at once.
    pub(crate) fn misunderstood(&self, guard: Guard, spelling: Spelling) {
        match spelling {
            Spelling::Quoted => self.change(guard, |condition| {
                if condition.spelling == Spelling::Quoted && condition.enforcement != Enforcement::Refused {
                    condition.spelling = Spelling::Bare;
                    condition.enforcement = Enforcement::Untested;
                }
            }),
            Spelling::Bare => self.refused(guard),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_kind_of_request_says_nothing_of_another_and_late_news_undoes_nothing() {
        let store = Capabilities::new(&[Feature::Copies], Enforcement::Untested);
        store.tested(Guard::PutNew, Enforcement::Enforced);
        store.refused(Guard::Delete);
        store.tested(Guard::Delete, Enforcement::Enforced);
        assert!(store.enforces(Guard::PutNew) && !store.enforces(Guard::Delete) && !store.enforces(Guard::PutOver));

        for _ in 0..3 {
            store.misunderstood(Guard::PutOver, Spelling::Quoted);
        }
        assert_eq!(store.condition(Guard::PutOver).spelling, Spelling::Bare);
        assert_eq!(store.enforcement(Guard::PutOver), Enforcement::Untested);
        assert!(!store.suspect(Feature::Copies) && store.has(Feature::Copies));
    }
}
