"""Reads the body of a request. A field that is not declared, or has a value that is not, is a 400 that names it."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json

from fusewright.server.errors import ApiError

_Item = TypeVar("_Item")
_LONGEST_NAME = 200  # characters of a client's own name for a field that an error repeats
# The first wrong item is enough, and a million of them would each make an error.
Items = Annotated[list[_Item], Field(fail_fast=True)]
Some = Annotated[list[_Item], Field(fail_fast=True, min_length=1)]
# An object costs a hundred times as much to check as a number or a string does.
_MOST_OBJECTS = 4096
Objects = Annotated[list[_Item], Field(fail_fast=True, max_length=_MOST_OBJECTS)]
SomeObjects = Annotated[list[_Item], Field(fail_fast=True, min_length=1, max_length=_MOST_OBJECTS)]
Token = Annotated[int, Field(ge=0, lt=2**31)]


class Fields(BaseModel):
    """An object of the protocol."""

    # Validators are built at first use, since a server needs only those of its own task.
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """To the protocol, null is the same as absent."""
        if isinstance(given, dict) and None in given.values():
            return {name: value for name, value in given.items() if value is not None}
        return given


class Body(Fields):
    model: str | None = None

    @classmethod
    def from_json(cls, body: bytes) -> Self:
        try:
            given = from_json(body, allow_inf_nan=False, cache_strings="keys")
        except ValueError as error:
            raise ApiError(HTTPStatus.BAD_REQUEST, f"The body is not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError(HTTPStatus.BAD_REQUEST, "The body must be a JSON object.")
        return cls.from_fields(given)

    @classmethod
    def from_fields(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problems = error.errors(include_url=False, include_context=False, include_input=False)
            raise _refusal(problems, given) from None


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(HTTPStatus.BAD_REQUEST, f"Invalid '{param}': {problem}.", param, "invalid_value")


def _refusal(problems: Sequence[ErrorDetails], given: Mapping[str, Any]) -> ApiError:
    """Tells of the first wrong field. Each choice of a union has a problem, and the deepest was the one meant."""
    field = problems[0]["loc"][:1]
    problem = max((each for each in problems if each["loc"][:1] == field), key=_depth)
    param = _path(problem, given)[:_LONGEST_NAME]
    match problem["type"]:
        case "missing":
            return ApiError(HTTPStatus.BAD_REQUEST, f"'{param}' is required.", param, "missing_required_parameter")
        case "extra_forbidden":
            return ApiError(HTTPStatus.BAD_REQUEST, f"'{param}' is not supported.", param, "unsupported_parameter")
        case "too_long":
            message = f"'{param}' is too long: {problem['msg']}."
            return ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message, param, "array_above_max_length")
    return invalid(param, problem["msg"][:1].lower() + problem["msg"][1:_LONGEST_NAME])


def _depth(problem: ErrorDetails) -> tuple[bool, bool, int]:
    """An object of the wrong `type` has wrong fields too, but its type is the cause."""
    return problem["type"] == "too_long", problem["loc"][-1] == "type", len(problem["loc"])


def _path(problem: ErrorDetails, given: Any) -> str:
    """Such as `messages[0].content`. Pydantic's own has the names of unions' choices too, which are in no request."""
    path = ""
    for place, step in enumerate(problem["loc"], 1):
        if isinstance(given, list) and isinstance(step, int):
            path += f"[{step}]"
            given = given[step]
        elif isinstance(given, dict) and step in given:
            path += f".{step}"
            given = given[step]
        elif problem["type"] == "missing" and place == len(problem["loc"]):
            path += f".{step}"
    return path.removeprefix(".")


def _form_of(given: Any) -> str | None:
    if isinstance(given, str):
        return "a text"
    if isinstance(given, list) and given:
        return {str: "some texts", int: "a list of tokens", list: "some lists of tokens"}.get(type(given[0]))
    return None


Texts = Annotated[
    Annotated[str, Tag("a text")]
    | Annotated[Items[str], Tag("some texts")]
    | Annotated[Items[Token], Tag("a list of tokens")]
    | Annotated[Items[Some[Token]], Tag("some lists of tokens")],
    Discriminator(
        _form_of,
        custom_error_type="texts",
        custom_error_message="It should be a string, a list of tokens, or a list of either that is not empty",
    ),
]


def each_text(texts: Texts) -> Sequence[str | Sequence[int]]:
    several: Any = [texts] if isinstance(texts, str) or isinstance(texts[0], int) else texts
    return list(several)
