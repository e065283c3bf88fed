"""Makes room for tools in a chat template that has none.

A few lines of Jinja go before the template, and turn definitions, calls and results into the text of plain messages.
They are saved with the tokenizer, so other runtimes write the same prompt. A conversation without tools is unchanged.
"""

from lmkiln.data.tokenizers.chat_messages import PROBE_CALL, PROBE_QUESTION, PROBE_RESULT, PROBE_SYSTEM, PROBE_TOOL
from lmkiln.data.tokenizers.chat_renderer import Renderer

_DEFINITIONS = r"""{%- if tools -%}
  {%- set listed = namespace(text='<tools>\n') -%}
  {%- for tool in tools -%}
    {%- set listed.text = listed.text + ((tool['function'] if 'function' in tool else tool) | tojson) + '\n' -%}
  {%- endfor -%}
  {%- set listed.text = listed.text + '</tools>' -%}
  {%- if messages[0]['role'] == 'system' -%}
    {%- set messages = [{'role': 'system', 'content': messages[0]['content'] + '\n\n' + listed.text}] + messages[1:] -%}
  {%- else -%}
    {%- set messages = OPENING -%}
  {%- endif -%}
{%- endif -%}
"""
_AS_SYSTEM_MESSAGE = "[{'role': 'system', 'content': listed.text}] + messages"
_IN_FIRST_MESSAGE = (
    r"[{'role': messages[0]['role'], 'content': listed.text + '\n\n' + messages[0]['content']}] + messages[1:]"
)
_CALLS = r"""{%- set called = namespace(messages=[], text='') -%}
{%- for message in messages -%}
  {%- if 'tool_calls' in message and message['tool_calls'] -%}
    {%- set called.text = message['content'] or '' -%}
    {%- for call in message['tool_calls'] -%}
      {%- set arguments = call['function']['arguments'] -%}
      {%- set called.text = called.text + ('\n' if called.text else '') + '<tool_call>{"name": '
        + (call['function']['name'] | tojson) + ', "arguments": '
        + (arguments if arguments is string else (arguments | tojson)) + '}</tool_call>' -%}
    {%- endfor -%}
    {%- set called.messages = called.messages + [{'role': 'assistant', 'content': called.text}] -%}
  {%- else -%}
    {%- set called.messages = called.messages + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = called.messages -%}
"""
# The results of several calls share one turn, since such a template may want the roles to alternate.
_RESULTS = r"""{%- set answered = namespace(messages=[], text='') -%}
{%- for message in messages -%}
  {%- if message['role'] == 'tool' -%}
    {%- set answered.text = answered.text + '<tool_response>' + message['content'] + '</tool_response>' -%}
    {%- if loop.last or messages[loop.index]['role'] != 'tool' -%}
      {%- set answered.messages = answered.messages + [{'role': 'user', 'content': answered.text}] -%}
      {%- set answered.text = '' -%}
    {%- endif -%}
  {%- else -%}
    {%- set answered.messages = answered.messages + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = answered.messages -%}
"""


def with_room_for_tools(renderer: Renderer) -> str:
    """Returns the renderer's template, after the lines for whatever it would leave out or refuse."""
    lines = ""
    if "probe_description" not in renderer.probe([PROBE_QUESTION], [PROBE_TOOL]):
        has_system = PROBE_SYSTEM.content in renderer.probe([PROBE_SYSTEM, PROBE_QUESTION])
        lines += _DEFINITIONS.replace("OPENING", _AS_SYSTEM_MESSAGE if has_system else _IN_FIRST_MESSAGE)
    call = PROBE_CALL
    if "probe_value" not in renderer.probe([PROBE_QUESTION, call], [PROBE_TOOL]):
        lines += _CALLS
        call = call._replace(content="a", calls=())
    if PROBE_RESULT.content not in renderer.probe([PROBE_QUESTION, call, PROBE_RESULT], [PROBE_TOOL]):
        lines += _RESULTS
    return lines + (renderer.template or "")
