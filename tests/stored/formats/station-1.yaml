version: 1
name: line2
deadline_ms: 500
cameras:
  top: {source: "rtsp://viewer:hunter2@camera1/stream", latency_ms: 150}
  side: {source: "gige:23817", trigger: Line1, features: {ExposureTime: 2000}}
jobs:
  1: {top: plates}
  2: {top: plates, side: sorted}
modbus: {port: 5020, allow: [10.0.0.5, 10.0.1.0/24]}
opcua:
mqtt:
  host: broker
  username: line2
  password: ${BROKER_PASSWORD}
