//! Turning packets into requests and results into packets. Every packet gets an answer that fits a frame.

use bytes::{Buf, Bytes};
use prost::Message;
use prost::encoding::{self, DecodeContext, WireType};

use crate::{Action, Code, Effect, Error, Outcome, Packet, Reply, Request};

/// The most bytes in one message.
pub const MAX_FRAME: usize = 128 << 10;
/// The most bytes of data in one message, leaving room for the envelope and a path.
pub const MAX_PAYLOAD: usize = 120 << 10;
/// The most bytes in an id.
pub const MAX_ID: usize = 128;
/// How many of the ids in `Request.received` count.
pub const MAX_RECEIVED: usize = 64;

/// An id that nobody else will choose.
pub fn fresh_id() -> String {
    format!("{:024x}", rand::random::<u128>() >> 32)
}

impl Request {
    /// Reads a request and takes its action out, or gives the reply that refuses it. The peer has the
    /// features for which `has_feature` holds.
    #[allow(clippy::result_large_err, reason = "a refusal is a whole reply")]
    pub fn accept(packet: &Packet, has_feature: impl Fn(&str) -> bool) -> Result<(Self, Action), Reply> {
        let refuse = |error| {
            let (id, action) = salvage(packet.bytes.clone());
            Reply::new(id, action, Outcome::Error(error))
        };
        let resend = "Send one execd.v1.Request in each packet.";
        if packet.truncated {
            return Err(refuse(Error::request_too_large()));
        }
        if packet.bytes.is_empty() {
            return Err(refuse(Error::invalid("the packet is empty", resend)));
        }
        let mut request = Self::decode(packet.bytes.clone())
            .map_err(|why| refuse(Error::invalid(format_args!("the packet is no request: {why}"), resend)))?;
        request.check_id().map_err(refuse)?;
        let see_hello = "Use only what `hello` lists under features.";
        if let Some(lacking) = request.needs.iter().find(|need| !has_feature(need)) {
            let message = format_args!("this peer lacks the feature {lacking:?}");
            return Err(refuse(Error::new(Code::Unsupported, message, see_hello)));
        }
        match request.action.take() {
            Some(action) => Ok((request, action)),
            None => Err(refuse(Error::new(Code::Unsupported, "the request has no known action", see_hello))),
        }
    }

    /// Refuses an id that is empty or too long.
    pub fn check_id(&self) -> Result<(), Error> {
        match self.id.len() {
            1..=MAX_ID => Ok(()),
            length => Err(Error::invalid(
                format_args!("the id has {length} bytes"),
                format_args!("Use an id of 1 to {MAX_ID} bytes."),
            )),
        }
    }
}

impl Error {
    /// The refusal of a request that does not fit a frame.
    pub fn request_too_large() -> Self {
        let next = "Send less at once; a large file or patch goes in chunks, by `upload`.";
        Self::new(Code::TooLarge, format_args!("the request is larger than {MAX_FRAME} bytes"), next)
    }
}

/// Reads the id and the action's name from the fields that precede the damage in a packet.
fn salvage(mut rest: Bytes) -> (String, &'static str) {
    let (mut id, mut action) = (String::new(), "");
    while let Ok((tag, wire)) = encoding::decode_key(&mut rest) {
        let field = rest.clone();
        let whole = encoding::skip_field(wire, tag, &mut rest, DecodeContext::default()).is_ok();
        if wire == WireType::LengthDelimited {
            // Decode a request with only this field. An action's body is left out: its tag gives the name.
            let mut alone = Vec::new();
            encoding::encode_key(tag, wire, &mut alone);
            let is_id = tag == 1 && whole;
            alone.extend(if is_id { &field[..field.len() - rest.remaining()] } else { &[0][..] });
            match Request::decode(&alone[..]) {
                Ok(Request { action: Some(known), .. }) => action = known.name(),
                Ok(request) if is_id && request.id.len() <= MAX_ID => id = request.id,
                _ => {}
            }
        }
        if !whole {
            break;
        }
    }
    (id, action)
}

impl Reply {
    /// The reply to the request `id`. An error is marked with the action's name, and a result that would not
    /// fit a frame becomes an error.
    pub fn new(id: String, action: &str, mut outcome: Outcome) -> Self {
        // The margin holds the id, and lets `recall` carry this reply inside its own.
        if outcome.encoded_len() > MAX_FRAME - 4 * MAX_ID {
            let fault = Error::internal("the reply does not fit a frame");
            outcome = Outcome::Error(fault.with_effect(Effect::Unknown));
        }
        if let Outcome::Error(error) = &mut outcome {
            error.action = action.into();
        }
        Self { id, result: Some(outcome), ..Self::default() }
    }

    /// The same with its output or diff marked as left out, if it has any.
    pub fn without_content(&self) -> Option<Self> {
        let mut bare = self.clone();
        match bare.result.as_mut()? {
            Outcome::Exec(ran) | Outcome::Git(ran) | Outcome::RunHeld(ran) if ran.quotes() => {
                ran.ending.iter_mut().for_each(|it| (it.suspects, it.walls) = Default::default());
                let dropped: usize = ran.output.drain(..).map(|chunk| chunk.data.len()).sum();
                ran.omitted_bytes = ran.omitted_bytes.saturating_add(dropped as u64);
            }
            Outcome::Edit(edited) if !edited.diff.is_empty() => {
                (edited.diff, edited.diff_cut) = (String::new(), true)
            }
            _ => return None,
        }
        Some(bare)
    }

    /// The error, if the action was refused or failed.
    pub fn error(&self) -> Option<&Error> {
        if let Some(Outcome::Error(error)) = &self.result { Some(error) } else { None }
    }
}
